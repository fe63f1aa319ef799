"""Rendering of a sweep's comparison, in the terminal and as HTML."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dynens.metrics.functions import format_metric_name
from dynens.report.terminal import print_line
from dynens.report.text import format_score, format_std, render_template
from dynens.runs.status import Job
from dynens.runs.sweep import Ranking, Sweep
from dynens.utils.text import escape_control_characters


def build_sections(sweep: Sweep) -> dict[str, list[tuple[str, str, str, str]]]:
    """Return the table's rows (variant, mean, standard deviation, seed count) by heading.

    There is one section for each dataset, and a last one with the mean ranks.
    """
    sections = {}
    for (dataset_name, metric), summary in sweep.summary.groupby(["data", "metric"]):
        sections[f"{dataset_name}: {format_metric_name(metric)}"] = [
            (row.variant, format_score(row.mean, metric), format_std(row.std, metric), str(row.seeds))
            for row in summary.itertuples()
        ]
    ranking = sweep.ranking
    if ranking is not None:
        sections[f"mean rank over {_format_dataset_count(ranking)}"] = [
            (variant, f"{rank:.2f}", "", "") for variant, rank in ranking.mean_ranks.items()
        ]
    return sections


def format_verdict(ranking: Ranking) -> str:
    """Return a sentence that says which methods differ significantly from the best-ranked one."""
    mean_ranks = ranking.mean_ranks
    best_variant = mean_ranks.index[0]
    rank_differences = mean_ranks.iloc[1:] - mean_ranks.iloc[0]
    tied_variants = rank_differences.index[rank_differences < ranking.critical_difference]
    test_description = (
        f"Nemenyi test at 5%, over {_format_dataset_count(ranking)}; "
        f"critical difference {ranking.critical_difference:.2f}"
    )
    if len(tied_variants) == len(rank_differences):
        return f"No two methods differ significantly in mean rank ({test_description})."
    if len(tied_variants) > 0:
        tied_names = ", ".join(tied_variants)
        return f"{best_variant} ranks first, but not significantly above {tied_names} ({test_description})."
    return f"{best_variant} ranks first, significantly above every other method ({test_description})."


def print_comparison(sweep: Sweep, incomplete_jobs: list[Job], console: Console) -> None:
    """Print the score table, the verdict, the notes and the jobs that have no results."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("method", overflow="fold")
    for heading in ("mean", "std", "seeds"):
        table.add_column(heading, justify="right", no_wrap=True)
    for heading, rows in build_sections(sweep).items():
        table.add_row(Text(escape_control_characters(heading), "bold"))
        for variant, *cells in rows:
            table.add_row(Text(f"  {escape_control_characters(variant)}"), *cells)
    if sweep.runs:
        console.print(table, "")

    if sweep.ranking is not None:
        print_line(format_verdict(sweep.ranking), console)
    for note in sweep.notes:
        print_line(note, console)
    n_finished = len(sweep.runs)
    print_line(f"{n_finished:,} of {n_finished + len(incomplete_jobs):,} jobs finished.", console)
    for job in incomplete_jobs:
        print_line(f"  {job}", console)


def write_comparison_page(sweep: Sweep, incomplete_jobs: list[Job], sweep_name: str, path: Path) -> None:
    """Write the comparison to `path` as a self-contained HTML page."""
    ranking = sweep.ranking
    render_template(
        "sweep.html",
        path,
        name=sweep_name,
        sweep=sweep,
        sections=build_sections(sweep),
        ranking=ranking,
        verdict=None if ranking is None else format_verdict(ranking),
        incomplete_jobs=incomplete_jobs,
    )


def _format_dataset_count(ranking: Ranking) -> str:
    n_datasets = len(ranking.signed_scores)
    return "1 data set" if n_datasets == 1 else f"{n_datasets:,} data sets"
