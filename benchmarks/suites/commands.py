"""Measure the time and peak memory of whole commands with default parameters, including startup.

cases:
  quickstart    `--help`, the default dataset with an empty and a warm cache, and `--file` if it is passed
  scale         train on CSV files of increasing size, and predict with the model of the first
  many_classes  train on the probabilities of five deep models, with embeddings as the features
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.datasets import describe_size, make_many_class_problem, make_mixed_frame
from benchmarks.records import Measurement
from benchmarks.timing import profile_command

EXECUTABLE = Path(sys.executable).with_name("dynens")
CSV_CHUNK_SIZE = 100_000
SAMPLES_PER_CLASS = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--n-samples", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--n-predict-samples", type=int, nargs="*", default=[1, 500_000, 5_000_000])
    parser.add_argument("--n-classes", type=int, default=1000, help="for the case many_classes")
    parser.add_argument("--file", type=Path, help="a dataset with a column `target`, for the case quickstart")
    parser.add_argument("--device", default="cpu")


def profile_training(directory: Path, device: str, seed: int, *overrides: str) -> dict[str, float]:
    """Profile `dynens train`, which writes its cache and its run to `directory`."""
    common_overrides = [f"device={device}", f"seed={seed}", "cache_dir=cache", "hydra.run.dir=run"]
    return profile_command([EXECUTABLE, "train", *overrides, *common_overrides], directory)


def make_file_overrides(path: Path) -> list[str]:
    return ["data=file", f"data.path={path.resolve()}", "data.target=target"]


def write_csv(path: Path, n_samples: int, seed: int) -> None:
    with path.open("wb") as file:
        for start in range(0, n_samples, CSV_CHUNK_SIZE):
            frame = make_mixed_frame(min(n_samples - start, CSV_CHUNK_SIZE), seed + start)
            options = pyarrow.csv.WriteOptions(include_header=start == 0)
            pyarrow.csv.write_csv(pa.Table.from_pandas(frame), file, options)


def write_many_class_files(directory: Path, n_samples: int, n_classes: int, seed: int) -> list[str]:
    """Write the embeddings and the outputs to `directory`, and return the overrides that select them."""
    X, outputs, y = make_many_class_problem(n_samples, n_classes, seed)
    np.save(directory / "outputs.npy", outputs)
    path = directory / "embeddings.parquet"
    pd.DataFrame(X).add_prefix("e").assign(target=y).to_parquet(path)
    return [*make_file_overrides(path), "data.outputs=outputs.npy", "pool=precomputed"]


def measure_quickstart(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        yield Measurement("", "dynens", profile_command([EXECUTABLE, "--help"], directory), "--help")
        for cache_state in ("empty", "warm"):
            metrics = profile_training(directory, args.device, seed, "model=neighbor_acc")
            yield Measurement("default", "dynens", metrics, f"train model=neighbor_acc, {cache_state} cache")
        if args.file:
            metrics = profile_training(directory, args.device, seed, *make_file_overrides(args.file))
            yield Measurement(args.file.stem, "dynens", metrics, "train, empty cache")


def measure_scale(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        path = directory / "data.csv"
        for index, n_samples in enumerate(args.n_samples):
            write_csv(path, n_samples, seed)
            metrics = profile_training(directory, args.device, seed, *make_file_overrides(path))
            yield Measurement(describe_size(n_samples), "dynens", metrics, "train, empty cache")
            if index == 0:
                (directory / "run" / "model").rename(directory / "model")

        command = [EXECUTABLE, "predict", "model", path, "-o", "predictions.csv", "--device", args.device]
        variant = f"predict with the model of {describe_size(args.n_samples[0])}"
        for n_samples in args.n_predict_samples:
            write_csv(path, n_samples, seed)
            yield Measurement(
                describe_size(n_samples), "dynens", profile_command(command, directory), variant
            )


def measure_many_classes(args: argparse.Namespace, seed: int) -> Iterator[Measurement]:
    n_samples = SAMPLES_PER_CLASS * args.n_classes
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        overrides = write_many_class_files(directory, n_samples, args.n_classes, seed)
        metrics = profile_training(directory, args.device, seed, *overrides)
    dataset = f"{describe_size(n_samples)}, {args.n_classes:,} classes"
    yield Measurement(dataset, "dynens", metrics, "train pool=precomputed")


CASES = {"quickstart": measure_quickstart, "scale": measure_scale, "many_classes": measure_many_classes}
