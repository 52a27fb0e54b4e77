"""The entry point. Heavy imports wait until the arguments are read, so that --help answers at once."""

import gc
import io
import logging
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path

from .._interrupts import interruptible
from .._io.errors import writing
from .._io.output import check_input, check_not_replaced, check_output, is_same_file
from .._problems import ImputationWarning
from ._arguments import build_parser, in_flags

_ROLES = {"reference_file": "the reference", "genes": "the list of genes", "empty_droplets": "the unfiltered matrix"}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        with interruptible(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the libraries' remarks are addressed to programmers
            warnings.simplefilter("default", ImputationWarning)
            warnings.showwarning = lambda message, *_, **__: _tell("warning", in_flags(str(message)))
            if "input" in arguments:  # the usual slips need not wait for the imports
                check_input(arguments.input)
                if arguments.output:
                    check_not_replaced(_further_inputs(arguments), arguments.output)
                    check_output(arguments.output, arguments.suffixes, arguments.force, arguments.input)
            with _quick_imports() if argv is None else nullcontext():  # with argv, the process is the caller's
                from . import _commands

            with redirect_stdout(io.StringIO()) as printed, _telling_input():
                _commands.run(arguments)
            _print_whole(printed.getvalue())
        if argv is None:
            gc.freeze()  # Python would search all objects for garbage as it exits, which takes 0.1 s
        return 0
    except KeyboardInterrupt:
        status, message = 130, "Interrupted."
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        return 141
    except (ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        status = 1
        message = str(error) or type(error).__name__
    except Exception as error:  # from a library: a cluster that lost its workers, a codec
        status = 1
        message = f"{type(error).__name__}: {error}"
    _tell("error", message)  # not sooner, since a progress bar stays on the line for as long as the exception lives
    return status


def _further_inputs(arguments: Namespace) -> Iterator[tuple[str, Path]]:
    """Every file that the command may read besides its input, with its role. The input has rules of its own."""
    paths = [(name, value) for name, value in vars(arguments).items() if isinstance(value, Path)]
    words = [*arguments.option, *(("genes", word) for word in getattr(arguments, "genes", None) or ())]
    # Unlike Path.exists, this takes any text, such as a list of genes that is too long for the name of a file.
    paths += [(name, Path(word)) for name, word in words if isinstance(word, str) and os.path.lexists(word)]
    for name, path in paths:
        if name not in ("input", "output") and not is_same_file(path, arguments.input):
            yield _ROLES.get(name, f"the {name.replace('_', ' ')}"), path


@contextmanager
def _quick_imports() -> Iterator[None]:
    """Imports make many objects and no garbage. And anndata and zarr would load libraries that no command uses."""
    unused = {"dask", "xarray", "fsspec"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(unused))  # type: ignore[arg-type]  # None stands for "not installed"
    gc.disable()
    try:
        yield
    finally:
        for name in unused:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


@contextmanager
def _telling_input() -> Iterator[None]:
    """Show how the input was read."""
    logger = logging.getLogger("scimpute_tools._io")
    handler = logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def _print_whole(text: str) -> None:
    """Print in UTF-8, through a file of our own, so that text that was not written is an error.

    Python's standard output drops the rest of a partial write under PYTHONUNBUFFERED, and else is flushed too late.
    """
    if sys.stdout is not sys.__stdout__ or not sys.stdout:  # the caller is collecting the text
        print(text, end="")
        return
    sys.stdout.flush()
    with writing("to standard output"), os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8") as stdout:
        stdout.write(text)


def _tell(kind: str, message: object) -> None:
    line = "".join(letter if letter.isprintable() else " " for letter in str(message))
    print(f"scimpute-tools: {kind}: {line}", file=sys.stderr)
