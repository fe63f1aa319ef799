"""Parsing of the columns of a file of predictions as labels or as scores."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from dynens.data.parsing import to_trimmed_strings
from dynens.data.raw_rows import RawRows
from dynens.data.schema import Column
from dynens.utils.text import normalize_spelling
from dynens.validation.label_outputs import ANSWER_PREFIX
from dynens.validation.precomputed import PrecomputedPool
from dynens.validation.score_outputs import list_label_formats

_PROBABILITY_PATTERN = "(p|prob|probs|proba|probability)"


@dataclass(frozen=True)
class OutputSpec:
    """What the files predict.

    Attributes:
        classes: the class labels, or None in regression.
        prediction_columns: the names or glob patterns in `data.prediction`.
        target_copies: the columns whose values showed in training that they are copies of the target.
        pool: the fitted pool, or None in training.
    """

    target_name: str
    classes: np.ndarray | None
    prediction_columns: list[str] = field(default_factory=list)
    target_copies: list[str] = field(default_factory=list)
    pool: PrecomputedPool | None = None


def parse_outputs(rows: RawRows, source_names: dict[str, str], spec: OutputSpec) -> pd.DataFrame:
    """Parse the labels as text and all other outputs as numbers."""
    label_names = {
        name for name in source_names if spec.classes is not None and name.startswith(ANSWER_PREFIX)
    }
    if spec.pool is not None:
        label_names |= set(spec.pool.default_confidences)
    numbers = parse_numbers(
        rows, [source for name, source in source_names.items() if name not in label_names]
    )
    outputs = {}
    for name, source_name in source_names.items():
        if name in label_names:
            outputs[name] = to_trimmed_strings(rows.raw_table[source_name]).to_pandas()
        else:
            outputs[name] = numbers[source_name]
    return pd.DataFrame(outputs)


def parse_numbers(rows: RawRows, names: list[str]) -> pd.DataFrame:
    if not names:
        return pd.DataFrame()
    with rows.add_file_name():
        parser = rows.make_parser(names)
        for name in names:
            parser.columns[name] = Column("number", parser.columns[name].unit)
        remedy = "name another column in data.prediction"
        return pd.DataFrame({name: parser.parse_column(name, remedy) for name in names})


def find_named_class(name: str, classes: np.ndarray | None) -> int | None:
    """Return the index of the one of two `classes` whose probability `name` denotes, or else None.

    >>> classes = np.array(["fraud", "ok"])
    >>> [find_named_class(name, classes) for name in ("p_fraud", "OK prob", "proba_0", "prediction")]
    [0, 1, 0, None]
    """
    if classes is None or len(classes) != 2:
        return None
    for notation in list_label_formats(classes):
        for index, label in enumerate(notation):
            pattern = re.escape(_strip_separators(label))
            prefixed_pattern = rf"({_PROBABILITY_PATTERN}|\.pred){pattern}"
            if re.fullmatch(rf"{prefixed_pattern}|{pattern}{_PROBABILITY_PATTERN}", _strip_separators(name)):
                return index
    return None


def _strip_separators(text: str) -> str:
    """Case-fold `text`, and remove its separators and brackets, but not the minus sign of the class -1."""
    return re.sub(r"[\s_()\[\]]|(?<=[^\W_])-", "", text.casefold())


def invert_scores(scores: pd.DataFrame, is_logit: bool) -> pd.DataFrame:
    """Convert the scores of one of two classes to those of the other class."""
    return -scores if is_logit else 1 - scores


def group_class_columns(names: list[str], classes: np.ndarray | None) -> dict[str, dict[str, str]]:
    """Return, by prefix, each complete set of columns such as `cat`, `p_cat` or `proba_0`, by class."""
    if classes is None:
        return {}
    notations = list_label_formats(classes)
    for notation in notations:
        suffixes = [normalize_spelling(suffix) for suffix in notation]
        alternatives = "|".join(map(re.escape, suffixes))
        pattern = re.compile(rf"(?P<prefix>.*?)((?<![^\W_])|(?<=\D)(?=\d))(?P<suffix>{alternatives})[\])]?")
        names_by_prefix = defaultdict[str, dict[str, str]](dict)
        for name in names:
            if match := pattern.fullmatch(normalize_spelling(name)):
                names_by_prefix[match["prefix"]][match["suffix"]] = name
        groups = {
            prefix: {label: names_by_suffix[suffix] for label, suffix in zip(notations[0], suffixes)}
            for prefix, names_by_suffix in names_by_prefix.items()
            if len(names_by_suffix) == len(classes)
        }
        if groups:
            return groups
    return {}


def has_any_class(rows: RawRows, name: str, spec: OutputSpec) -> bool:
    """Return whether any cell of the column `name` is a class label."""
    labels = set() if spec.classes is None else {normalize_spelling(label) for label in spec.classes.tolist()}
    return not labels.isdisjoint(map(normalize_spelling, rows.get_strings(name).dropna().unique()))
