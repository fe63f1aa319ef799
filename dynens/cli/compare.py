"""`dynens compare`: summarize a sweep's runs as a table, an HTML page and a CSV file."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dynens.runs import status
from dynens.runs.files import COMPARISON_CSV_FILE, COMPARISON_FILES, COMPARISON_HTML_FILE, METRICS_FILE
from dynens.runs.ownership import find_user_file, mark_files
from dynens.utils.files import open_atomic
from dynens.utils.text import escape_control_characters


def main(arguments: list[str]) -> None:
    args = parse_arguments(arguments)
    jobs = collect_jobs(args.directories)
    output_directory = args.output or args.directories[0]
    check_output_directory(output_directory)

    # Imported here so that --help and invalid arguments return quickly.
    import pandas as pd
    from rich.console import Console

    from dynens.report.csv import write_csv
    from dynens.runs.comparison import print_comparison, write_comparison_page
    from dynens.runs.sweep import Run, Sweep

    runs = []
    for job in jobs:
        if job.state == status.FINISHED:
            try:
                runs.append(Run.from_directory(job.directory))
            except ValueError as error:
                job.state = status.DAMAGED
                job.cause = str(error)
    runs.sort(key=lambda run: (run.directory / METRICS_FILE).stat().st_mtime)
    sweep = Sweep(runs, args.metric, args.baselines)
    incomplete_jobs = [job for job in jobs if job.state != status.FINISHED]
    print_comparison(sweep, incomplete_jobs, Console())

    output_directory.mkdir(parents=True, exist_ok=True)
    html_path = output_directory / COMPARISON_HTML_FILE
    write_comparison_page(sweep, incomplete_jobs, args.directories[0].resolve().name, html_path)
    mark_files(output_directory, [COMPARISON_HTML_FILE])

    incomplete_records = [
        {
            "run": str(job.directory),
            "status": job.state,
            "settings": job.distinct_overrides,
            "cause": job.cause,
        }
        for job in incomplete_jobs
    ]
    csv_path = output_directory / COMPARISON_CSV_FILE
    with open_atomic(csv_path) as file:
        write_csv(pd.concat([sweep.to_frame(), pd.DataFrame(incomplete_records)], ignore_index=True), file)
    mark_files(output_directory, [COMPARISON_CSV_FILE])
    print(escape_control_characters(f"Results: {html_path} and {csv_path}"))


def parse_arguments(arguments: list[str]) -> Namespace:
    parser = ArgumentParser(
        "dynens compare",
        description="Compare runs by the mean and standard deviation of their scores over seeds, and by "
        "their mean ranks over data sets. Writes compare.html and results.csv.",
    )
    parser.add_argument("directories", nargs="+", type=Path, metavar="SWEEP", help="a directory with runs")
    parser.add_argument("--metric", help="such as auc or mae (default: the one that the runs used)")
    parser.add_argument("--baselines", action="store_true", help="rank the static baselines too")
    parser.add_argument("-o", "--output", type=Path, help="the output directory (default: the first SWEEP)")
    return parser.parse_args(arguments)


def collect_jobs(directories: list[Path]) -> list[status.Job]:
    """Return the jobs in `directories`, each once even if the directories overlap."""
    unique_jobs = {}
    for directory in directories:
        jobs = status.find_jobs(directory)
        if not jobs:
            problem = "contains no runs" if directory.is_dir() else "is not a directory"
            raise FileNotFoundError(
                f"{directory} {problem}. Pass a sweep directory, as in multirun/DAY/TIME."
            )
        for job in jobs:
            unique_jobs[job.directory.resolve(), job.sweep_id, job.index] = job
    return list(unique_jobs.values())


def check_output_directory(directory: Path) -> None:
    """Raise ValueError if `directory` is a file, or if the comparison would overwrite the user's data."""
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"{directory} is a file. Pass -o a directory, for {' and '.join(COMPARISON_FILES)}.")
    paths = [directory / name for name in COMPARISON_FILES]
    nonempty_names = [path.name for path in paths if path.exists() and path.stat().st_size > 0]
    user_path = find_user_file(directory, nonempty_names)
    if user_path is not None:
        raise ValueError(
            f"{user_path} would be overwritten, and was edited or not written by dynens. Pass another -o."
        )
