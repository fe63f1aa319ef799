"""Selection of the training values that a schema stores, and therefore a saved model."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dynens.data.schema import LABEL_KINDS, Column, Schema
from dynens.preprocessing.distinct_rows import MIN_ROW_COUNT
from dynens.validation.column_types import (
    UNUSED_COLUMN_TYPES,
    ColumnTypes,
    count_categories,
    factorize_as_strings,
    format_category,
    has_nearly_unique_values,
    infer_feature_type,
)

MAX_STORED_CATEGORIES = 100_000


def select_categories(
    schema: Schema,
    X: pd.DataFrame,
    column_types: ColumnTypes,
    distinct_rows: np.ndarray | slice,
    has_raw_input_learners: bool,
    selected_names: Container[Any],
    encoded_names: Container[Any],
) -> Schema:
    """Return `schema` with only the categories that prediction needs, as a saved model stores them.

    The encoders ignore IDs and each category that occurs once, and need no values of free text.

    Args:
        X: the parsed training table.
        distinct_rows: an indexer of the rows that count, which excludes duplicates.
        has_raw_input_learners: whether a learner receives the table without encoding, and so may need more.
        selected_names: the columns that the method encodes even if they are IDs.
        encoded_names: the columns that the method or a built-in learner may read.
    """
    features = {}
    for name, value_count, (key, column) in zip(X, X.count().tolist(), schema.features.items()):
        column_type = column_types[name]
        if column_type == "id" and name in selected_names:
            column_type = infer_feature_type(X[name])
        is_encoded = name in encoded_names and column_type not in UNUSED_COLUMN_TYPES
        if not is_encoded and not has_raw_input_learners:
            column = Column("raw")
        elif column.kind in LABEL_KINDS:
            series = X[name].iloc[distinct_rows]
            column = _select_column_categories(column, column_type, series, has_raw_input_learners)
        features[key] = replace(column, is_encoded=is_encoded, is_empty=value_count == 0)
    return replace(schema, features=features)


def has_mostly_repeated_values(counts: pd.Series) -> bool:
    """Return whether at most half of the rows have a value that occurs once, given each value's count."""
    return bool(2 * (counts == 1).sum() <= counts.sum())


def _select_column_categories(
    column: Column, column_type: str, series: pd.Series, has_raw_input_learners: bool
) -> Column:
    if column_type in UNUSED_COLUMN_TYPES:
        return Column("raw")
    if column_type == "text":
        return Column("text")
    counts = count_categories(*factorize_as_strings(series)).drop("")
    # A learner may read the codes, which depend on all categories.
    if column.kind == "category" and has_raw_input_learners:
        has_unique_texts = column_type == "phrases" and (counts == 1).any()
        if has_mostly_repeated_values(counts) and not has_unique_texts:
            return replace(column, has_all_values=column_type == "category")
    if column_type == "phrases":
        return Column("text")
    # Such a column, typically a note or an e-mail address that few rows have, is reported as dropped.
    is_nearly_unique = has_nearly_unique_values(counts, counts.sum())
    frequent_counts = counts[counts >= MIN_ROW_COUNT].nlargest(MAX_STORED_CATEGORIES)
    labels = set() if is_nearly_unique else set(frequent_counts.index)
    values = sorted(labels)
    if column.kind == "category":
        values = [category for category in column.values or () if format_category(category) in labels]
    return replace(column, values=values, has_all_values=len(labels) == len(counts))
