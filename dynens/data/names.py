"""Column names: deduplication, and matching that ignores case and separators."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from dynens.utils.text import format_names

# The name given to a first column with an empty header cell, which is how pandas and R write their index.
UNNAMED_INDEX = "column_0"
_MAX_LISTED_NAMES = 12


def normalize_name(name: str) -> str:
    """Return `name` case-folded, without whitespace, hyphens and underscores."""
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def make_unique_names(header: Iterable[str]) -> list[str]:
    """Name blank columns by their index, and add a numeric suffix to repeated names.

    >>> make_unique_names(["", "a ", "a"])
    ['column_0', 'a', 'a.1']
    """
    names = [" ".join(name.split()) or f"column_{index}" for index, name in enumerate(header)]
    used_names = set(names)
    next_suffixes = Counter[str]()
    unique_names = []
    for name in names:
        unique_name = name
        if name in next_suffixes:
            while f"{name}.{next_suffixes[name]}" in used_names:
                next_suffixes[name] += 1
            unique_name = f"{name}.{next_suffixes[name]}"
        next_suffixes[name] += 1
        used_names.add(unique_name)
        unique_names.append(unique_name)
    return unique_names


def match_names(requested_names: Iterable[str], available_names: Iterable[str]) -> dict[str, str]:
    """Map requested names to available ones: an exact match, or else the only match after normalization.

    Requested names without such a match are omitted.
    """
    requested_names = set(requested_names)
    available_names = set(available_names)
    names_by_normalized_name = defaultdict(list)
    for name in available_names - requested_names:
        names_by_normalized_name[normalize_name(name)].append(name)
    matches = {}
    for name in requested_names:
        candidates = [name] if name in available_names else names_by_normalized_name[normalize_name(name)]
        if len(candidates) == 1:
            matches[name] = candidates[0]
    return matches


def suggest_name(name: str, available_names: Sequence[str]) -> str:
    """Return a sentence that suggests the closest match for `name`, or else lists `available_names`."""
    original_names = {normalize_name(available_name): available_name for available_name in available_names}
    close_matches = difflib.get_close_matches(normalize_name(name), original_names, n=1)
    if close_matches:
        return f"Did you mean {original_names[close_matches[0]]!r}?"
    return f"It has {format_names(available_names, _MAX_LISTED_NAMES)}."


def is_positional_key(key: object) -> bool:
    """Return whether `key` is an integer, or a generated name such as `column_3`."""
    return re.fullmatch(r"-?\d+|column_\d+", str(key)) is not None


def find_column(key: object, names: Sequence[str], option_name: str) -> str:
    """Return the column that `key`, the value of `data.<option_name>`, refers to.

    An integer that is not a column name is a 0-based position.
    """
    key = str(key)
    is_positional = is_positional_key(key)
    is_out_of_range = key.isdecimal() and int(key) >= len(names)
    if key in names or is_out_of_range or not is_positional:
        matches = match_names([key], names)
        if matches:
            return matches[key]
    else:
        position = int(key.removeprefix("column_"))
        if -len(names) <= position < len(names):
            return names[position]

    if is_positional:
        hint = f"Positions range from 0 to {len(names) - 1}."
    else:
        hint = suggest_name(key, names)
        if any(re.fullmatch(r"-?[\d.]+|column_1", name) for name in names):
            hint += " If the file has no header, pass the column's 0-based position."
    raise ValueError(f"The file has no column {key!r} (data.{option_name}). {hint}")
