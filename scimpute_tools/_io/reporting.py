"""From the input file to an AnnData, for commands that write no copy of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anndata import AnnData

from .._anndata import keys
from .formats import Source, recognise
from .opening import Opened, opened
from .output import check_output, drafting
from .sinks import ScratchSink
from .skeleton import skeleton, without_values


@dataclass(frozen=True)
class Reporting:
    adata: AnnData
    file: Opened
    sink: ScratchSink
    draft: Path | None

    def write(self, text: str) -> None:
        """The report, which is put in place if all goes well."""
        assert self.draft is not None
        self.draft.write_text(text, encoding="utf-8")


@contextmanager
def reporting(
    source: Source,
    options: Mapping[str, Any],
    report: Path | None,
    suffixes: tuple[str, ...],
    force: bool,
    *results: str,
) -> Iterator[Reporting]:
    """`options` are the function's arguments, and `results` the keys of stored results that it builds on."""
    with ExitStack() as stack:
        draft = None
        if report:
            check_output(report, suffixes, force, source.path)
            draft = stack.enter_context(drafting(report, force))
        scratch = draft.parent if draft else Path(stack.enter_context(TemporaryDirectory()))
        file = stack.enter_context(opened(source, scratch, "none"))
        yield Reporting(skeleton(file, options, *results), file, ScratchSink(scratch), draft)


def read_model(path: Path) -> AnnData:
    """A file's factor model, without its values."""
    with reporting(recognise(path, False), {}, None, (), False, keys.FACTORS) as found:
        return without_values(found.adata)
