"""Expansion of `data.outputs` and `--outputs` to the paths of the learners' files."""

import re
from pathlib import Path
from typing import Any

from dynens.data.array_files import ARRAY_SUFFIXES
from dynens.data.formats import resolve_file_path
from dynens.data.parquet import list_parquet_parts
from dynens.utils.checks import as_list

_SUFFIX_PATTERN = re.compile(
    r"(?i)\.(csv|tsv|txt|parquet|pq|xlsx?|jsonl?|ndjson|npy|npz|safetensors|pkl|feather)(\.(gz|bz2|xz))?$"
)
# Hidden files, such as macOS metadata, and Office lock files.
_IGNORED_FILE_PREFIXES = (".", "~$")


def is_single_path(outputs: Any) -> bool:
    """Return whether `outputs` is one path without a wildcard, so that the file may hold several learners."""
    patterns = as_list(outputs)
    return len(patterns) == 1 and "*" not in str(patterns[0])


def is_array_path(outputs: Any) -> bool:
    """Return whether `outputs` names a single array file, which holds the outputs of all learners."""
    is_path = isinstance(outputs, str | Path) and is_single_path(outputs)
    return is_path and Path(outputs).suffix.lower() in ARRAY_SUFFIXES


def find_output_files(patterns: Any) -> dict[str, Path]:
    """Expand paths and glob patterns, and return the files by learner name.

    A learner's name is the text that the wildcards match, or else its file name without the suffix. The
    result is empty for a single array file, and unless all patterns name files.
    """
    if is_array_path(patterns):
        return {}
    paths: dict[str, Path] = {}
    for pattern in map(str, as_list(patterns)):
        absolute_pattern = Path(pattern).expanduser().absolute()
        matching_paths = _expand_glob(absolute_pattern) if "*" in pattern else [absolute_pattern]
        if not _SUFFIX_PATTERN.search(pattern):
            if absolute_pattern.is_dir() and not _is_data_path(absolute_pattern):
                raise ValueError(
                    f"{pattern!r} is a directory without Parquet files. "
                    f"For one file per learner, pass a pattern such as {str(Path(pattern, '*.csv'))!r}."
                )
            matching_paths = list(filter(_is_data_path, matching_paths))
            if not matching_paths:
                return {}
        if not matching_paths:
            raise FileNotFoundError(f"No file matches {pattern!r}. Check the directory and the pattern.")
        for path in matching_paths:
            name = _derive_learner_name(path, absolute_pattern)
            if name in paths:
                raise ValueError(
                    f"{str(paths[name])!r} and {str(path)!r} have the same learner name {name!r}. Rename one."
                )
            paths[name] = resolve_file_path(path)
    return paths


def _is_data_path(path: Path) -> bool:
    return bool(list_parquet_parts(path) if path.is_dir() else _SUFFIX_PATTERN.search(path.name))


def _expand_glob(absolute_pattern: Path) -> list[Path]:
    """Return the sorted matches of a pattern in which square brackets are literal."""
    relative_pattern = str(absolute_pattern.relative_to(absolute_pattern.anchor)).replace("[", "[[]")
    paths = Path(absolute_pattern.anchor).glob(relative_pattern)
    return sorted(path for path in paths if not path.name.startswith(_IGNORED_FILE_PREFIXES))


def _derive_learner_name(path: Path, absolute_pattern: Path) -> str:
    regex = "(.*)".join(map(re.escape, str(absolute_pattern).split("*")))
    match = re.fullmatch(regex, str(path))
    wildcard_texts = [text for text in match.groups() if text] if match else []
    return _SUFFIX_PATTERN.sub("", "_".join(wildcard_texts)) or _SUFFIX_PATTERN.sub("", path.name)
