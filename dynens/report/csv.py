"""A CSV writer that prevents formula injection in spreadsheets."""

from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.csv

FORMULA_PATTERN = r"^\s*[=+\-@]|^[\t\r]"
NUMBER_PATTERN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


def write_csv(frame: pd.DataFrame, file: BinaryIO, header: bool = True) -> None:
    """Append `frame` to an open file. Text that a spreadsheet would run as a formula gets a leading `'`."""
    if header:
        header_frame = pd.DataFrame(columns=_escape_formulas(pd.Series(frame.columns)))
        file.write(header_frame.to_csv(index=False, lineterminator="\n").encode())
    columns = [
        pa.array(column if column.dtype.kind in "iuf" else _escape_formulas(column), from_pandas=True)
        for _, column in frame.items()
    ]
    table = pa.table(columns, names=[str(index) for index in range(len(columns))])
    pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))


def _escape_formulas(column: pd.Series) -> pd.Series:
    """Convert `column` to strings, and prefix each formula with `'`.

    >>> _escape_formulas(pd.Series(["=1+1", "-1", "-x", "a"])).tolist()
    ["'=1+1", '-1', "'-x", 'a']
    """
    text = column.astype(str)
    is_formula = text.str.contains(FORMULA_PATTERN) & ~text.str.fullmatch(NUMBER_PATTERN)
    return text.mask(is_formula, "'" + text)
