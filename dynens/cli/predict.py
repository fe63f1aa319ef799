"""`dynens predict`: write a saved model's predictions for the rows of a file, as CSV."""

import os
import re
import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from dynens.cli import import_and_freeze_gc
from dynens.utils.files import open_atomic

READER_OPTIONS = ("encoding", "separator", "decimal", "header", "dayfirst", "sheet")

# The reader's errors name its options by their `dynens train` keys, such as data.encoding.
READER_KEY_PATTERN = re.compile(rf"\bdata\.(?P<option>{'|'.join(READER_OPTIONS)}|prediction)\b")

NON_CSV_SUFFIXES = (
    *(".parquet", ".pq", ".xlsx", ".xls", ".json", ".npy", ".npz", ".tsv"),
    *(".gz", ".bz2", ".xz", ".zip"),
)


def main(arguments: list[str]) -> None:
    args = build_parser().parse_intermixed_args(arguments)
    args.reader_options = {name: getattr(args, name) for name in READER_OPTIONS}
    try:
        write_predictions(args)
    except ValueError as error:
        raise ValueError(READER_KEY_PATTERN.sub(r"--\g<option>", str(error))) from error
    except BrokenPipeError:
        # The consumer closed the pipe, as `head` does. Without this, flushing at exit raises again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "dynens predict",
        description="Write a CSV with the ID columns, prediction and p_<class> for each row of FILE.",
    )
    parser.add_argument(
        "model_path", metavar="MODEL", type=_parse_path, help="a saved model or a run directory"
    )
    parser.add_argument(
        "input_path",
        metavar="FILE",
        type=_parse_path,
        nargs="?",
        help="the rows to predict; optional if the model has no features",
    )
    parser.add_argument(
        "-o",
        "--out",
        dest="output_path",
        metavar="OUT",
        type=_parse_path,
        help="the file to write (default: standard output)",
    )
    parser.add_argument("--weights", action="store_true", help="add w_<learner>, each learner's weight")
    parser.add_argument(
        "--outputs",
        metavar="FILE",
        type=_parse_path,
        help="a precomputed pool's outputs: an array file, a table, or a pattern such as 'test/*.csv'",
    )
    parser.add_argument(
        "--prediction",
        dest="prediction_columns",
        metavar="COLUMN",
        action="append",
        help="the column of --outputs that has the predictions (default: as in training); may be repeated",
    )
    parser.add_argument(
        "--coverage",
        type=float,
        metavar="FRACTION",
        help="add a prediction interval (lower, upper) or set (in_<class>) with this coverage",
    )
    parser.add_argument(
        "--id",
        dest="id_columns",
        metavar="COLUMN",
        action="append",
        default=[],
        help="copy this column to the output; may be repeated",
    )
    parser.add_argument(
        "--trust", metavar="TYPE", action="append", help="allow the model to load this type; may be repeated"
    )
    parser.add_argument("--device", help="auto, cpu, cuda or one GPU, as in cuda:1")

    reader_group = parser.add_argument_group("format of FILE (default: detected)")
    reader_group.add_argument("--encoding", help="such as utf-8 or cp1252")
    reader_group.add_argument("--separator", help="one character, or comma, semicolon, tab")
    reader_group.add_argument("--decimal", help="point or comma")
    reader_group.add_argument(
        "--header", type=_parse_bool, metavar="true|false", help="whether the first row has the column names"
    )
    reader_group.add_argument(
        "--dayfirst", type=_parse_bool, metavar="true|false", help="whether 01/02/2024 is in February"
    )
    reader_group.add_argument("--sheet", help="the sheet of a workbook")
    return parser


def write_predictions(args: Namespace) -> None:
    # The imports are deferred, so that --help and a missing file do not wait for pandas and torch.
    from dynens.data.formats import resolve_file_path
    from dynens.data.output_paths import find_output_files
    from dynens.data.parquet import list_parquet_parts

    args.learner_paths = find_output_files(args.outputs)
    precomputed_paths = args.learner_paths.values() or [args.outputs]
    input_paths = [resolve_file_path(path) for path in (args.input_path, *precomputed_paths) if path]
    input_paths += [part for path in input_paths for part in list_parquet_parts(path)]
    if args.prediction_columns and not args.learner_paths:
        raise ValueError("--prediction selects a column of the tables in --outputs. Pass those, or omit it.")

    import_and_freeze_gc("dynens.cli.batch_predict")
    from dynens.cli.batch_predict import iter_predictions
    from dynens.estimators import load
    from dynens.report.csv import write_csv
    from dynens.storage.directory import find_model_directory, list_model_files

    model_directory = find_model_directory(args.model_path)
    if args.output_path:
        _check_output_path(args.output_path, [*input_paths, *list_model_files(model_directory)])
    with _open_output(args.output_path) as file:
        estimator = load(model_directory, args.trust, device=args.device)
        for chunk_index, predictions in enumerate(iter_predictions(estimator, args)):
            write_csv(predictions, file, header=chunk_index == 0)


def _check_output_path(output_path: Path, protected_paths: list[Path]) -> None:
    if output_path.is_dir() or not output_path.parent.is_dir():
        raise ValueError(f"-o must name a file in an existing directory, got {str(output_path)!r}.")
    if output_path.exists() and any(output_path.samefile(path) for path in protected_paths):
        raise ValueError(
            f"Cannot overwrite {str(output_path)!r}: it is an input or part of the model. Pass another -o."
        )
    if output_path.suffix.lower() in NON_CSV_SUFFIXES:
        raise ValueError(
            f"Predictions are written as CSV, not as {output_path.suffix}. Pass -o a name ending in .csv."
        )


@contextmanager
def _open_output(path: Path | None) -> Iterator[BinaryIO]:
    """Yield a file whose content is written to `path`, or standard output, only if the block succeeds."""
    if path is not None and (path.is_file() or not path.exists()):
        with open_atomic(path.resolve()) as file:
            yield file
        return

    # A pipe or a device cannot be replaced atomically, so the content is buffered in a temporary file.
    with TemporaryFile() as temporary_file:
        yield temporary_file
        temporary_file.seek(0)
        with path.open("wb") if path else nullcontext(sys.stdout.buffer) as stream:
            shutil.copyfileobj(temporary_file, stream)
            stream.flush()


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


def _parse_bool(text: str) -> bool | str:
    """Parse "true" or "false". Other text is returned unchanged, for the reader to reject."""
    return {"true": True, "false": False}.get(text.lower(), text)
