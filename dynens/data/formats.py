"""Dispatch by file format. Every reader yields Arrow tables, of strings unless the format has types."""

import csv
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dynens.data.arff import read_arff
from dynens.data.delimited import read_delimited
from dynens.data.excel import read_excel
from dynens.data.header import LayoutHints
from dynens.data.json_lines import JSON_LINES_SUFFIXES, read_json_lines
from dynens.data.names import is_positional_key, suggest_name
from dynens.data.parquet import PARQUET_SUFFIXES, list_parquet_parts, read_parquet
from dynens.data.parsing import is_blank, to_trimmed_strings
from dynens.data.schema import Layout
from dynens.data.text_files import COMPRESSED_OPENERS, DEFAULT_CODE_PAGE, detect_encoding
from dynens.utils.memory import check_fits_in_memory

_UNSUPPORTED_SUFFIXES = (
    ".xls",
    ".ods",
    ".json",
    ".zip",
    ".pkl",
    ".npy",
    ".npz",
    ".feather",
    ".pdf",
)
_READ_ERRORS = (
    OSError,
    EOFError,
    csv.Error,
    lzma.LZMAError,
    zlib.error,
    zipfile.BadZipFile,
    pa.ArrowException,
)


class Block(NamedTuple):
    """Consecutive data rows, with their 0-based indices in the file. Rows of empty cells are skipped.

    Attributes:
        stop_index: the index after the block's last row, even if that row is empty.
    """

    layout: Layout
    raw_table: pa.Table
    row_indices: np.ndarray
    stop_index: int


def resolve_file_path(path: str | Path) -> Path:
    """Return `path` with "~" expanded. Raise unless it is a file or a directory of Parquet parts."""
    path = Path(str(path)).expanduser()
    if path.is_dir() and not list_parquet_parts(path):
        raise ValueError(f"{str(path)!r} is a directory without Parquet files. Pass the path of a file.")
    if not path.exists():
        sibling_names = sorted(sibling.name for sibling in path.parent.glob("*"))
        hint = suggest_name(path.name, sibling_names) if sibling_names else "Check the path."
        raise FileNotFoundError(
            f"The directory {str(path.parent.absolute())!r} has no file {path.name!r}. {hint}"
        )
    return path


def read_blocks(path: Path, layout: Layout, hints: LayoutHints) -> Iterator[Block]:
    """Yield the file's data rows in order, in non-empty blocks. Raise if there are none."""
    uncompressed_path = path.with_suffix("") if path.suffix.lower() in COMPRESSED_OPENERS else path
    suffix = uncompressed_path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise ValueError(f"{suffix} files are not supported. Save {path.name!r} as CSV, Parquet or .xlsx.")
    row_offset = 0
    has_rows = False
    try:
        if suffix in PARQUET_SUFFIXES or path.is_dir():
            reader = read_parquet(path, layout)
        elif suffix in (".xlsx", ".xlsm"):
            reader = read_excel(path, layout, hints)
        else:
            encoding = layout.encoding or detect_encoding(path, hints.layout.code_page or DEFAULT_CODE_PAGE)
            layout = replace(layout, encoding=encoding)
            if suffix == ".arff":
                reader = read_arff(path, layout)
            elif suffix in JSON_LINES_SUFFIXES:
                reader = read_json_lines(path, layout, hints)
            else:
                reader = read_delimited(path, layout, hints)
        with add_encoding_hint(layout):
            for inferred_layout, raw_table in reader:
                n_rows = len(raw_table)
                indices = (
                    _find_filled_rows(raw_table) if inferred_layout.is_csv_or_excel else np.arange(n_rows)
                )
                if len(indices):
                    has_rows = True
                    filled_table = raw_table if len(indices) == n_rows else raw_table.take(indices)
                    yield Block(inferred_layout, filled_table, row_offset + indices, row_offset + n_rows)
                row_offset += n_rows
    except UnicodeError:
        raise ValueError(
            f"{path.name!r} is not {layout.encoding or 'UTF-8'} text. "
            "Set data.encoding, such as cp1252 or cp932."
        ) from None
    except _READ_ERRORS as error:
        raise ValueError(f"{path.name!r} cannot be read ({error}). Export or copy it again.") from None
    if not has_rows:
        raise ValueError(f"{path.name!r} has no data rows. Export it again, or pass another path.")


def read_raw_table(
    path: Path, layout: Layout, hints: LayoutHints, is_selected: Callable[[str], bool] | None = None
) -> Block:
    """Read the whole file as one block, with its inferred layout and its unparsed columns.

    Args:
        is_selected: whether to keep the column with a given name, after the first. None keeps all columns.
    """
    blocks = []
    total_bytes = 0
    for block in read_blocks(path, layout, hints):
        if is_selected is not None:
            # An Arrow table needs a column to have rows.
            first_name, *other_names = block.raw_table.column_names
            selected_names = [first_name, *filter(is_selected, other_names)]
            block = block._replace(raw_table=block.raw_table.select(selected_names))
        blocks.append(block)
        total_bytes += block.raw_table.nbytes
        check_fits_in_memory(total_bytes, repr(path.name))
    raw_table = _concatenate_blocks(blocks, path)
    # Trailing separators produce unnamed, empty columns.
    while (
        raw_table.num_columns > 1
        and is_positional_key(raw_table.column_names[-1])
        and is_blank(raw_table.columns[-1])
    ):
        raw_table = raw_table.remove_column(raw_table.num_columns - 1)
    row_indices = np.concatenate([block.row_indices for block in blocks])
    return Block(blocks[0].layout, raw_table, row_indices, blocks[-1].stop_index)


def _concatenate_blocks(blocks: list[Block], path: Path) -> pa.Table:
    try:
        # The Parquet parts in a directory may differ in type, as integers and floats do.
        return pa.concat_tables([block.raw_table for block in blocks], promote_options="permissive")
    except pa.ArrowException as error:
        raise ValueError(
            f"The parts of {path.name!r} have different column types ({error}). Export them again."
        ) from None


@contextmanager
def add_encoding_hint(layout: Layout) -> Iterator[None]:
    """Append the file's code page to a ValueError, because a wrong code page garbles column names."""
    try:
        yield
    except ValueError as error:
        # Callers handle the subclasses UnicodeError and ArrowInvalid by type.
        if type(error) is not ValueError or layout.code_page is None:
            raise
        hint = f"The file was read as {layout.code_page}; if characters look wrong, set data.encoding."
        raise ValueError(f"{error} {hint}") from None


def _find_filled_rows(raw_table: pa.Table) -> np.ndarray:
    """Return the indices of the rows with at least one non-blank cell."""
    blank_indices = np.arange(len(raw_table))
    for raw_column in raw_table.columns:
        is_blank_cell = pc.is_null(to_trimmed_strings(raw_column.take(blank_indices))).to_numpy()
        blank_indices = blank_indices[is_blank_cell]
        if not len(blank_indices):
            break
    return np.delete(np.arange(len(raw_table)), blank_indices)
