"""Text as editors and spreadsheets save it."""

import codecs
import io
from dataclasses import dataclass
from pathlib import Path

from cutlayer import memory
from cutlayer.errors import InputError

MAX_FILE_BYTES = 1_000_000_000
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # first, since it begins like UTF-16's
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class TextFile:
    path: Path
    content: bytes
    encoding: str

    def lines(self) -> io.TextIOWrapper:
        """With every kind of line end made a line feed."""
        return io.TextIOWrapper(io.BytesIO(self.content), self.encoding, errors="replace")

    @property
    def notes(self) -> tuple[str, ...]:
        guessed = self.encoding == "cp1252"
        return (f"{self.path.name}: is not UTF-8, and was read as Windows-1252.",) * guessed


def require_readable(path: Path) -> int:
    """The file's size."""
    try:
        size = path.stat().st_size
        path.open("rb").close()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if size > MAX_FILE_BYTES:
        limit = memory.in_units(MAX_FILE_BYTES)
        raise InputError(f"{path} is {memory.in_units(size)}, and the limit for a file is {limit}.")
    return size


def read_text(path: Path) -> TextFile:
    memory.require(4 * require_readable(path), f"Reading {path}", "Use fewer rows.")
    content = path.read_bytes()
    file = TextFile(path, content, _encoding(content))
    start = file.lines().read(4096)
    if sum(mark < " " and mark not in "\t\n\f\x1b" for mark in start) > 2 + len(start) / 25:
        raise InputError(
            f"{path} is not text. Give a CSV, TSV, Parquet, Excel or .npz file, not compressed."
        )
    return file


def _encoding(content: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    start = content[:4096]
    for offset, encoding in enumerate(("utf-16-be", "utf-16-le")):
        if start[offset::2].count(0) > len(start) / 4 > 4 * start[1 - offset :: 2].count(0):
            return encoding
    try:
        content.decode()
    except UnicodeDecodeError:
        return "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "cp1252"
    return "utf-8-sig"
