"""Run a benchmark suite, or render saved records as Markdown tables.

python -m benchmarks SUITE [options]
python -m benchmarks SUITE --help
python -m benchmarks table RECORDS.jsonl [RECORDS.jsonl ...]
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import product
from pathlib import Path
from types import ModuleType

from benchmarks.records import Record, append_records, collect_environment, make_records, read_records
from benchmarks.suites import OUTPUT_DIRECTORY, SUITES

PROGRAM = "python -m benchmarks"


def build_main_parser() -> argparse.ArgumentParser:
    """Build the parser of the first argument. It imports no suite, so that --help is fast."""
    suite_list = "\n".join(f"  {name:12}{description}" for name, description in SUITES.items())
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description=__doc__,
        epilog=f"suites:\n{suite_list}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=[*SUITES, "table"], metavar="SUITE", help="a suite, or `table`")
    return parser


def build_suite_parser(name: str, suite: ModuleType) -> argparse.ArgumentParser:
    """Build a parser with the common options and those of `suite`, which may override their defaults."""
    parser = argparse.ArgumentParser(
        prog=f"{PROGRAM} {name}",
        description=suite.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--cases", nargs="+", choices=suite.CASES, default=list(suite.CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="default: %(default)s")
    parser.add_argument(
        "--output",
        type=Path,
        default=OUTPUT_DIRECTORY / f"{name}.jsonl",
        help="the file that records are appended to (default: %(default)s)",
    )
    parser.set_defaults(max_threads=None)
    suite.add_arguments(parser)
    return parser


@contextmanager
def limit_threads(max_threads: int | None) -> Iterator[None]:
    """Limit torch, OpenMP and BLAS to `max_threads` threads. None keeps their defaults."""
    import torch
    from threadpoolctl import threadpool_limits

    if max_threads is None:
        yield
        return
    previous_count = torch.get_num_threads()
    torch.set_num_threads(max_threads)
    try:
        with threadpool_limits(max_threads):
            yield
    finally:
        torch.set_num_threads(previous_count)


def run_suite(name: str, argv: list[str]) -> list[Record]:
    """Run the requested cases for each seed. Records are saved as they arrive, to survive an interruption."""
    suite = import_module(f"benchmarks.suites.{name}")
    parser = build_suite_parser(name, suite)
    args = parser.parse_args(argv)
    options = {key: value for key, value in vars(args).items() if not isinstance(value, Path)}
    records = []
    with limit_threads(args.max_threads):
        environment = collect_environment(options.get("device", "auto"))
        for case, seed in product(args.cases, args.seeds):
            for measurement in suite.CASES[case](args, seed):
                new_records = make_records(measurement, name, case, seed, environment, options)
                append_records(args.output, new_records)
                records.extend(new_records)
                print(f"{case}, seed {seed}: {measurement}", file=sys.stderr, flush=True)
    if not records:
        parser.error("nothing was measured. Check the data directory and the options that select from it.")
    print(f"Appended {len(records)} records to {args.output}.", file=sys.stderr)
    return records


def load_records(argv: list[str]) -> list[Record]:
    """Load the records of the files that the arguments of `table` name."""
    parser = argparse.ArgumentParser(
        prog=f"{PROGRAM} table", description="Render records as Markdown tables."
    )
    parser.add_argument("paths", nargs="+", type=Path, metavar="RECORDS", help="a JSON Lines file")
    paths = parser.parse_args(argv).paths
    try:
        records = [record for path in paths for record in read_records(path)]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not records:
        parser.error("the files contain no records.")
    return records


def main(argv: list[str]) -> None:
    command = build_main_parser().parse_args(argv[:1]).command
    records = load_records(argv[1:]) if command == "table" else run_suite(command, argv[1:])

    from benchmarks.markdown import render_records

    print(render_records(records))


if __name__ == "__main__":
    main(sys.argv[1:])
