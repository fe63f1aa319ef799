"""Measure the time and peak memory of the Python API on synthetic data, against a peer where one exists.

cases:
  methods        each method on precomputed outputs, so without the learners' time
  answers        fusion of text labels, of which 5% are missing
  cascade        fit, predict and `ask`
  intervals      `predict_interval` and `predict_set` against `predict`
  estimator      learners and stacking together, against scikit-learn's StackingClassifier
  default_model  save, load and predict, against joblib
  readers        reading files, against pandas
  protocols      each evaluation protocol, and the HTML report
  skipping       `max_learners` with eight SVMs that are each fitted on one octant
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import joblib
import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import StackingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from benchmarks.datasets import FusionData, describe_size, make_binary_problem, make_mixed_frame
from benchmarks.models import make_estimator, make_method
from benchmarks.records import Measurement
from benchmarks.timing import profile_call
from dynens import DynamicEnsembleClassifier, LossPredictor, evaluate, load
from dynens.data import read_table
from dynens.evaluation.protocols import DEFAULT_REPEATS
from dynens.fusion import CLASSIC_METHODS, METHODS
from dynens.report.page import write_report

N_POOL_SAMPLES = 2000
N_WARMUP_SAMPLES = 500
# The classic methods search every reference sample, so their time is quadratic.
MAX_CLASSIC_FIT_SAMPLES = 100_000
MAX_CLASSIC_PREDICT_SAMPLES = 20_000
N_DEFAULT_MODEL_SAMPLES = 5000
# The limit for every protocol that has several splits.
MAX_RESAMPLING_SAMPLES = 100_000
N_LEAVE_ONE_OUT_SAMPLES = 100
# By file suffix: pandas' writer, its reader, and a limit on the samples for formats that are slow to write.
FILE_FORMATS = {
    "csv": (pd.DataFrame.to_csv, pd.read_csv, np.inf),
    "csv.gz": (pd.DataFrame.to_csv, pd.read_csv, 100_000),
    "parquet": (pd.DataFrame.to_parquet, pd.read_parquet, np.inf),
    "xlsx": (pd.DataFrame.to_excel, pd.read_excel, 10_000),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--n-samples", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="NAME")
    parser.add_argument("--device", default="cpu")


def measure_call(
    variant: str, n_samples: int, function: Callable[[], Any], system: str = "dynens"
) -> Measurement:
    return Measurement(describe_size(n_samples), system, profile_call(function), variant)


def make_fast_pool() -> list[tuple[str, Any]]:
    return [
        ("nb", GaussianNB()),
        ("linear", LogisticRegression()),
        ("tree", DecisionTreeClassifier(max_depth=6)),
    ]


def make_fusion_data(n_samples: int, seed: int) -> FusionData:
    """Generate the binary problem with the outputs of the fast pool, which is fitted on other samples."""
    X_pool, y_pool = make_binary_problem(N_POOL_SAMPLES, seed + 1)
    X, y = make_binary_problem(n_samples, seed)
    outputs = [learner.fit(X_pool, y_pool).predict_proba(X) for _, learner in make_fast_pool()]
    return FusionData(X, np.stack(outputs, axis=1), y)


def make_precomputed_model(method: str, device: str, seed: int, is_regression: bool = False) -> Any:
    return make_estimator(is_regression, "precomputed", make_method(method), device=device, random_state=seed)


def measure_methods(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for n_samples in args.n_samples:
        X, outputs, y = make_fusion_data(n_samples, seed)
        for method in args.methods:
            if method in CLASSIC_METHODS and n_samples > MAX_CLASSIC_FIT_SAMPLES:
                continue
            model = make_precomputed_model(method, args.device, seed)
            if n_samples == args.n_samples[0]:
                # Exclude the imports, which the suite `commands` includes.
                model.fit(X[:N_WARMUP_SAMPLES], y[:N_WARMUP_SAMPLES], outputs[:N_WARMUP_SAMPLES])
            yield measure_call(f"{method}: fit", n_samples, partial(model.fit, X, y, outputs))
            max_batch_size = (
                min(n_samples, MAX_CLASSIC_PREDICT_SAMPLES) if method in CLASSIC_METHODS else n_samples
            )
            for batch_size in (1, max_batch_size):
                predict = partial(model.predict_proba, X[:batch_size], outputs[:batch_size])
                yield measure_prediction(f"{method}: predict", batch_size, n_samples, predict)


def measure_prediction(
    variant: str, batch_size: int, n_train: int, predict: Callable[[], Any], system: str = "dynens"
) -> Measurement:
    """Profile `predict`. The label includes `n_train`, as the time may depend on the size of the model."""
    dataset = f"{describe_size(batch_size)}, fitted on {n_train:,}"
    return Measurement(dataset, system, profile_call(predict), variant)


def make_label_outputs(n_samples: int, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """Generate five learners' labels out of ten classes, with confidences for two, and the true labels."""
    classes = np.array([f"class {index}" for index in range(10)])
    y = rng.choice(classes, n_samples)
    outputs = pd.DataFrame()
    for index, correct_fraction in enumerate(np.linspace(0.4, 0.8, 5)):
        is_correct = rng.random(n_samples) < correct_fraction
        outputs[f"answer_{index}"] = np.where(is_correct, y, rng.choice(classes, n_samples))
    outputs = outputs.mask(rng.random(outputs.shape) < 0.05)
    return outputs.assign(confidence_0=rng.random(n_samples), confidence_1=rng.random(n_samples)), y


def measure_answers(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    rng = np.random.default_rng(seed)
    for n_samples in args.n_samples:
        outputs, y = make_label_outputs(n_samples, rng)
        for method in ("majority", "stacking"):
            model = make_precomputed_model(method, args.device, seed)
            yield measure_call(f"{method}: fit", n_samples, partial(model.fit, None, y, outputs))
            for batch_size in (1, n_samples):
                predict = partial(model.predict, None, outputs[:batch_size])
                yield measure_prediction(f"{method}: predict", batch_size, n_samples, predict)


def measure_cascade(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    """Time `ask` before any learner has been queried, and again after the first."""
    for n_samples in args.n_samples:
        X, outputs, y = make_fusion_data(n_samples, seed)
        model = make_precomputed_model("cascade", args.device, seed)
        yield measure_call("fit", n_samples, partial(model.fit, X, y, outputs))
        learner_names = [f"learner_{index}" for index in range(outputs.shape[1])]
        queried_mask = model.ask(X)[:, None] == learner_names
        observed_outputs = np.where(queried_mask[:, :, None], outputs, np.nan)
        for batch_size in (1, n_samples):
            calls = {
                "predict": partial(model.predict, X[:batch_size], outputs[:batch_size]),
                "first ask": partial(model.ask, X[:batch_size]),
                "second ask": partial(model.ask, X[:batch_size], observed_outputs[:batch_size]),
            }
            for variant, function in calls.items():
                yield measure_prediction(variant, batch_size, n_samples, function)


def measure_intervals(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for n_samples in args.n_samples:
        X, _ = make_binary_problem(n_samples, seed)
        signal = X[:, :4].sum(axis=1)
        estimates = signal[:, None] - X[:, :3] - X[:, 3:4]
        problems = {"predict_interval": (signal, estimates), "predict_set": (signal > 0, expit(estimates))}
        for name, (y, outputs) in problems.items():
            model = make_precomputed_model("stacking", args.device, seed, name == "predict_interval")
            yield measure_call(f"fit for {name}", n_samples, partial(model.fit, X, y, outputs))
            systems = {"dynens": getattr(model, name), "dynens predict": model.predict}
            for batch_size in (1, n_samples):
                for system, function in systems.items():
                    predict = partial(function, X[:batch_size], outputs=outputs[:batch_size])
                    yield measure_prediction(name, batch_size, n_samples, predict, system)


def measure_estimator(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for n_samples in args.n_samples:
        X, y = make_binary_problem(n_samples, seed)
        models = {
            "dynens": DynamicEnsembleClassifier(make_fast_pool(), "stacking", device=args.device),
            "scikit-learn": StackingClassifier(make_fast_pool()),
        }
        for system, model in models.items():
            yield measure_call("fit", n_samples, partial(model.fit, X, y), system)
            for batch_size in (1, n_samples):
                predict = partial(model.predict, X[:batch_size])
                yield measure_prediction("predict", batch_size, n_samples, predict, system)


def measure_default_model(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    X, y = make_binary_problem(N_DEFAULT_MODEL_SAMPLES, seed)
    model = DynamicEnsembleClassifier(device=args.device, n_jobs=-1).fit(X, y)
    with TemporaryDirectory() as directory:
        model_directory = Path(directory, "model")
        pickle_path = Path(directory, "model.joblib")
        # Exclude the imports of the first save.
        model.save(model_directory)
        yield measure_call("save", len(X), partial(model.save, model_directory))
        yield measure_call("save", len(X), partial(joblib.dump, model, pickle_path), "joblib")
        yield measure_call("load", len(X), partial(load, model_directory))
        yield measure_call("load", len(X), partial(joblib.load, pickle_path), "joblib")
    for batch_size in (1, len(X)):
        yield measure_prediction("predict", batch_size, len(X), partial(model.predict, X[:batch_size]))


def measure_readers(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    for n_samples in args.n_samples:
        frame = make_mixed_frame(n_samples, seed)
        for suffix, (write_frame, read_frame, max_samples) in FILE_FORMATS.items():
            if n_samples > max_samples:
                continue
            with TemporaryDirectory() as directory:
                path = Path(directory, f"data.{suffix}")
                write_frame(frame, path, index=False)
                yield measure_call(suffix, n_samples, partial(read_table, path, "target"))
                yield measure_call(suffix, n_samples, partial(read_frame, path), "pandas")


def measure_protocols(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    model = DynamicEnsembleClassifier(make_fast_pool(), "stacking", cv=0.3, device=args.device)

    def format_evaluation(X: np.ndarray, y: np.ndarray, protocol: str) -> str:
        """Evaluate `model` and format the result, which computes its lazy scores and comparisons."""
        return repr(evaluate(model, X, y, eval=protocol))

    for n_samples in args.n_samples:
        X, y = make_binary_problem(n_samples, seed)
        for protocol in DEFAULT_REPEATS:
            if protocol == "holdout" or (protocol != "loo" and n_samples <= MAX_RESAMPLING_SAMPLES):
                yield measure_call(protocol, n_samples, partial(format_evaluation, X, y, protocol))
        with TemporaryDirectory() as directory:
            write_page = partial(write_report, evaluate(model, X, y), Path(directory, "report.html"))
            yield measure_call("report.html", n_samples, write_page)
    X, y = make_binary_problem(N_LEAVE_ONE_OUT_SAMPLES, seed)
    yield measure_call("loo", len(X), partial(format_evaluation, X, y, "loo"))


def measure_skipping(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    n_octants = 8
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(34_000, 12))
    octants = (X[:, :3] > 0) @ [1, 2, 4]
    coefficients = rng.normal(0, 0.5, (n_octants, 9))
    y = (np.sin((X[:, 3:] * coefficients[octants]).sum(axis=1)) > 0).astype(int)
    boundaries = [16_000, 24_000]
    X_pool, X_holdout, X_test = np.split(X, boundaries)
    y_pool, y_holdout, y_test = np.split(y, boundaries)
    octant_masks = [octants[: len(X_pool)] == octant for octant in range(n_octants)]
    pool = [SVC().fit(X_pool[mask], y_pool[mask]) for mask in octant_masks]
    for max_learners in (None, 2):
        method = LossPredictor("soft", sharpness=4, max_learners=max_learners)
        model = DynamicEnsembleClassifier(pool, method, cv="prefit", device=args.device, random_state=seed)
        accuracy = model.fit(X_holdout, y_holdout).score(X_test, y_test)
        metrics = profile_call(partial(model.predict, X_test)) | {"accuracy_percent": 100 * accuracy}
        yield Measurement(describe_size(len(X_test)), "dynens", metrics, f"max_learners={max_learners}")


CASES = {
    "methods": measure_methods,
    "answers": measure_answers,
    "cascade": measure_cascade,
    "intervals": measure_intervals,
    "estimator": measure_estimator,
    "default_model": measure_default_model,
    "readers": measure_readers,
    "protocols": measure_protocols,
    "skipping": measure_skipping,
}
