"""What the name of a column in a file of predictions says about its content."""

import re

from dynens.data.names import UNNAMED_INDEX, normalize_name
from dynens.validation.column_types import normalize_column_name

# Normalized names. caret and tidymodels count rows from 1. The other names do not imply a first number.
_ONE_BASED_ROW_NAMES = {"rowindex", ".row"}
_ROW_NUMBER_NAMES = {
    *("index", "idx", "row", "rownumber", "rowname", "rownames", "unnamed:0", normalize_name(UNNAMED_INDEX)),
    *_ONE_BASED_ROW_NAMES,
}
# In order of preference, because a tidymodels workflow set has both `wflow_id` and `model`.
MODEL_COLUMN_NAMES = ("wflow_id", "learner", "model", "model_name", "model_id", "estimator", "algorithm")

# The remaining patterns and sets apply to lowercase words.
_FOLD_PATTERN = re.compile(r"(cv |k ?)?(fold|split|resample|repeat|rep)( ?(id|index|idx|number|no|\d+))?")
_RUN_PATTERN = re.compile(
    rf"{_FOLD_PATTERN.pattern}|config|seed|epoch|residuals?|(abs |squared )?error|loss|(is )?correct"
    r"|(.* )?(explanation|reasoning|rationale)|latency.*"
)
# These may also be features.
_METADATA_PATTERN = re.compile(r"timestamp|(sample )?weights?|(.* )?(comment|notes?|prompt|tokens|cost)")
# These extra columns may also be what a model predicts.
_QUANTITY_PATTERN = re.compile(r"weights?|error|loss|latency.*|(.* )?(tokens|cost)")
# These describe the uncertainty of a prediction.
_STATISTIC_WORDS = {
    *("std", "stdev", "stddev", "sd", "se", "stderr", "sigma", "var", "variance", "uncertainty", "entropy"),
    *("lower", "upper", "lwr", "upr", "lo", "hi"),
}
_TRUTH_WORDS = {"true", "truth", "actual", "actuals", "obs", "observed", "gold", "groundtruth", "ytrue", "gt"}
_TRUTH_PATTERN = re.compile(r"y (test|val|valid|train|real)|(correct|expected) (answer|label|class)")
# These name the target as often as a predicted label.
_LABEL_WORDS = {"y", "label", "labels", "class", "answer", "target", "outcome"}
_PREDICTION_WORDS = {
    *("pred", "preds", "predict", "predicted", "prediction", "predictions"),
    *("forecast", "ypred", "yhat", "hat"),
}
_SCORE_WORDS = {
    *("p", "prob", "probs", "proba", "probability", "probabilities"),
    *("score", "scores", "logit", "logits"),
}
OUTPUT_WORDS = {*_PREDICTION_WORDS, *_SCORE_WORDS, "oof", "output"}


def _split_words(name: str) -> set[str]:
    return set(normalize_column_name(name).split())


def is_row_number_name(name: str) -> bool:
    return normalize_name(name) in _ROW_NUMBER_NAMES


def is_one_based_name(name: str) -> bool:
    """Return whether `name` is that of a row number that starts at 1. Polars' `row_index` starts at 0."""
    return name.casefold() in _ONE_BASED_ROW_NAMES


def is_fold_name(name: str) -> bool:
    return _FOLD_PATTERN.fullmatch(normalize_column_name(name)) is not None


def is_run_name(name: str) -> bool:
    """Return whether `name` describes how a prediction was made or scored, as `fold` and `residual` do."""
    return _RUN_PATTERN.fullmatch(normalize_column_name(name)) is not None


def is_metadata_name(name: str) -> bool:
    """Return whether `name` is that of a common extra column, such as `fold` or `comment`."""
    is_model_name = normalize_name(name) in map(normalize_name, MODEL_COLUMN_NAMES)
    return (
        is_model_name
        or is_run_name(name)
        or _METADATA_PATTERN.fullmatch(normalize_column_name(name)) is not None
    )


def is_quantity_name(name: str) -> bool:
    return _QUANTITY_PATTERN.fullmatch(normalize_column_name(name)) is not None


def is_statistic_name(name: str) -> bool:
    """Return whether `name` denotes the spread or a bound of a prediction, as `pred_std` does."""
    return bool(_split_words(name) & _STATISTIC_WORDS)


def is_truth_name(name: str) -> bool:
    """Return whether `name` denotes the true target.

    >>> [is_truth_name(name) for name in ("y_true", "obs", "Actual price", ".pred_TRUE", "label")]
    [True, True, True, False, False]
    """
    words = _split_words(name)
    is_named = bool(words & _TRUTH_WORDS or _TRUTH_PATTERN.fullmatch(normalize_column_name(name)))
    return is_named and not words & (_PREDICTION_WORDS | _SCORE_WORDS)


def is_label_name(name: str) -> bool:
    return normalize_column_name(name) in _LABEL_WORDS


def is_confidence_name(name: str) -> bool:
    return normalize_name(name).startswith("confidence")


def has_prediction_word(name: str) -> bool:
    return bool(_split_words(name) & _PREDICTION_WORDS)


def has_score_word(name: str) -> bool:
    return bool(_split_words(name) & _SCORE_WORDS)


def has_output_word(name: str) -> bool:
    return bool(_split_words(name) & OUTPUT_WORDS)


def is_generic_output_name(name: str) -> bool:
    """Return whether `name` denotes a prediction, and names neither a learner nor a statistic.

    >>> [is_generic_output_name(name) for name in ("y_pred", ".pred_class", "pred_svm", "pred_lower")]
    [True, True, False, False]
    """
    return has_output_word(name) and _split_words(name) <= OUTPUT_WORDS | _LABEL_WORDS
