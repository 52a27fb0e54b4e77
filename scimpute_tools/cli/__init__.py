"""The command line. Heavy imports wait until the arguments are read, so that --help answers at once."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

from .._interrupts import interruptible
from .._problems import ImputationWarning
from ._arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        with interruptible(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the libraries' remarks are addressed to programmers
            warnings.simplefilter("default", ImputationWarning)
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            from . import _commands

            _commands.run(arguments)
    except KeyboardInterrupt:
        _tell("error", "Interrupted.")
        return 130
    except (ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        _tell("error", str(error) or type(error).__name__)
        return 1
    except Exception as error:  # from a library: a cluster that lost its workers, a codec
        _tell("error", f"{type(error).__name__}: {error}")
        return 1
    return 0


def _tell(kind: str, message: object) -> None:
    line = "".join(letter if letter.isprintable() else " " for letter in str(message))
    print(f"scimpute-tools: {kind}: {line}", file=sys.stderr)
