"""Compare default parameters with TF-IDF and logistic regression, on one column of free text."""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

from benchmarks.records import Measurement
from benchmarks.timing import time_call
from dynens import DynamicEnsembleClassifier

INVERSE_REGULARIZATION_STRENGTHS = (1, 10, 30)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a Parquet file")
    parser.add_argument("text_column")
    parser.add_argument("target_column")


def measure_text(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    frame = pd.read_parquet(args.path).drop_duplicates(args.text_column)
    y = frame[args.target_column]
    X_train, X_test, y_train, y_test = train_test_split(
        frame[args.text_column], y, test_size=0.2, stratify=y, random_state=seed
    )
    models = {"dynens": DynamicEnsembleClassifier(n_jobs=-1, random_state=seed)}
    for C in INVERSE_REGULARIZATION_STRENGTHS:
        classifier = LogisticRegression(alpha=1 / C, max_iter=500)
        models[f"TF-IDF, C={C}"] = make_pipeline(TfidfVectorizer(), classifier)
    for system, model in models.items():
        fit_timing = time_call(partial(model.fit, X_train, y_train))
        score_timing = time_call(partial(model.score, X_test, y_test))
        metrics = {
            "accuracy_percent": 100 * score_timing.result,
            "fit_and_score_seconds": fit_timing.minimum + score_timing.minimum,
        }
        yield Measurement(args.path.stem, system, metrics)


CASES = {"text": measure_text}
