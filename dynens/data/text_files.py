"""Streaming access to text files, which may be compressed."""

import bz2
import csv
import gzip
import lzma
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

COMPRESSED_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
DEFAULT_CODE_PAGE = "cp1252"
# In characters. It also limits the length of a cell.
MAX_LINE_LENGTH = 1 << 24
_ENCODING_SAMPLE_BYTES = 1 << 20


def detect_encoding(path: Path, code_page: str) -> str:
    """Return the encoding, among UTF-8, UTF-16 and `code_page`, that decodes the start of the file.

    Only a sample is passed to charset_normalizer, because prediction must not load the whole file.

    Raises:
        UnicodeError: if none of them does.
    """
    with _get_opener(path)(path, "rb") as file:
        sample = file.read(_ENCODING_SAMPLE_BYTES) + file.readline(_ENCODING_SAMPLE_BYTES)
    # The sample must not end inside a character: it ends at a newline, which has two bytes in UTF-16.
    sample = sample.ljust(len(sample) + len(sample) % 2, b"\n")
    # Test validity only. Prose statistics (chunk_size) and "charset=" in a cell (preemptive_behaviour)
    # select the wrong encoding for tables.
    match = from_bytes(
        sample, steps=1, chunk_size=0, cp_isolation=["utf_8", "utf_16", code_page], preemptive_behaviour=False
    ).best()
    if match is None:
        raise UnicodeError
    return match.encoding


def open_text(path: Path, encoding: str) -> IO[str]:
    """Open a file for reading text. Decoding is strict, so an invalid byte raises UnicodeDecodeError."""
    # Python's utf_8 codec would keep a byte order mark as part of the first cell.
    codec = "utf_8_sig" if encoding == "utf_8" else encoding
    return _get_opener(path)(path, "rt", encoding=codec, newline="")


def iter_lines(file: IO[str]) -> Iterator[str]:
    """Yield lines of limited length, because one line of a small compressed file can exhaust memory."""
    while line := file.readline(MAX_LINE_LENGTH):
        if len(line) == MAX_LINE_LENGTH:
            raise csv.Error(f"a line exceeds the limit of {MAX_LINE_LENGTH:,} characters")
        yield line


def _get_opener(path: Path) -> Callable[..., IO[Any]]:
    return COMPRESSED_OPENERS.get(path.suffix.lower(), open)
