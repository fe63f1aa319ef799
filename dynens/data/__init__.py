"""File readers and built-in datasets."""

from dynens.data.reader import read_table

__all__ = ["read_table"]
