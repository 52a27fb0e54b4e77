"""The errors of HDF5, zarr and the parsers, in plain words and with the name of the file."""

import errno
import gzip
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

#: HDF5 says "Can't synchronously read data (the reason)".
HDF5_TEXT = re.compile(r"(?:Can't|Unable to) (?:synchronously )?(\w+) [^(]*\((.*)\)", re.DOTALL)


@contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise OSError(f"Cannot read {path}: {_reason(error)}") from error


@contextmanager
def writing(place: object, advice: str = "Make room, or write to another disk.") -> Iterator[None]:
    """A full disk is the cause of whatever else fails after it."""
    try:
        yield
    except Exception as error:
        if (code := _code(error)) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(f"Cannot write {place}: {os.strerror(code)}. {advice}") from error
        raise


@contextmanager
def text_file(path: Path) -> Iterator[IO[str]]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise ValueError(f"{path.name} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (gzip.BadGzipFile, EOFError) as error:
        raise ValueError(f"{path.name} is not a whole gzip file: {error}") from None


def _reason(error: Exception) -> str:
    if not (found := HDF5_TEXT.search(str(error))):
        return str(error).strip() or type(error).__name__
    if "lock" in found[2].split():
        return "another program has it open for writing. Close it there."
    if code := _code(error):
        return f"{os.strerror(code)}."
    return f"it is {'truncated' if 'truncated' in found[2] else 'damaged'}. Copy or download it again."


def _code(error: BaseException | None) -> int:
    """The system's error number, from this error or an earlier one. HDF5 may give it only in its text."""
    if error is None:
        return 0
    in_text = re.search(r"errno = (\d+)", str(error))
    return _code(error.__context__) or int(in_text[1] if in_text else getattr(error, "errno", None) or 0)
