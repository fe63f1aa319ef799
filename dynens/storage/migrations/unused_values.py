"""Removal of the training values that the schemas of formats 1 and 2 hold, and prediction does not need.

These formats do not record column types or counts, so the fitted encoders determine what is needed.
"""

from collections import defaultdict
from dataclasses import replace

from dynens.data.schema import LABEL_KINDS, Column, Schema
from dynens.ensemble.model import FittedEnsemble
from dynens.pool.encoded import Encoded
from dynens.pool.fitted_learner import Pool
from dynens.preprocessing.encoding import TableEncoder
from dynens.storage.migrations import iter_instances
from dynens.validation.column_types import MAX_CARDINALITY_RANGE, format_category


def drop_unused_values(schema: Schema, model: FittedEnsemble) -> Schema:
    """Return `schema` without the values of IDs and of free text, and without unused categories."""
    estimators = (
        [learner.estimator for learner in model.pool.learners] if isinstance(model.pool, Pool) else []
    )
    has_raw_input_learners = not all(isinstance(estimator, Encoded) for estimator in estimators)
    encoders = [
        value for value in iter_instances([model.encoder, estimators]) if isinstance(value, TableEncoder)
    ]
    text_names = {str(name) for encoder in encoders for name, _ in encoder.text_encoders_}
    encoded_labels: dict[str, set[str]] = defaultdict(set)
    # A column with more categories than a vocabulary holds may be target-encoded, which uses all of them.
    truncated_names = set()
    for encoder in encoders:
        for name, vocabulary in encoder.vocabularies_:
            encoded_labels[str(name)] |= vocabulary.keys() - {""}
            if estimators and len(vocabulary) == encoder.max_categories:
                truncated_names.add(str(name))

    features = {}
    for name, column in schema.features.items():
        if not has_raw_input_learners:
            column = replace(column, learner_format=None)
        labels = encoded_labels[name]
        # A selected column without a vocabulary is either constant or nearly unique.
        is_nearly_unique = (
            not labels
            and model.encoder.columns is None
            and len(column.values or ()) > MAX_CARDINALITY_RANGE[0]
        )
        are_codes_needed = column.kind == "category" and has_raw_input_learners and not is_nearly_unique
        if column.kind not in LABEL_KINDS or are_codes_needed:
            features[name] = column
        elif column.values is None or name in text_names or not labels:
            # The encoders were fitted on these strings as they are, so parsing must not trim them.
            features[name] = Column("raw", learner_format=column.learner_format)
        elif has_raw_input_learners or name in truncated_names:
            features[name] = column
        else:
            values = [category for category in column.values if format_category(category) in labels]
            features[name] = replace(column, values=values)
    return replace(schema, features=features)
