"""Render records as Markdown tables."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import pandas as pd

from benchmarks.records import Record
from benchmarks.summaries import ROW_KEYS, SUMMARIES, Table, pivot_means


def render_records(records: list[Record]) -> str:
    """Render one section for each suite and environment, so that different machines or commits never mix."""
    sections = defaultdict(list)
    for record in records:
        sections[record.suite, json.dumps(record.environment, sort_keys=True)].append(record)

    blocks = []
    for (suite, _), section_records in sections.items():
        frame = build_frame(section_records)
        seeds = ", ".join(map(str, frame["seed"].unique()))
        blocks.append(f"## {suite}")
        blocks.append(f"{describe_environment(section_records[0].environment)} Seeds: {seeds}.")
        tables = list(iter_case_tables(frame))
        for summarize in SUMMARIES.get(suite, []):
            tables.extend(summarize(frame))
        blocks.extend(f"### {title}\n\n{render_table(table)}" for title, table in tables if not table.empty)
    return "\n\n".join(blocks)


def build_frame(records: list[Record]) -> pd.DataFrame:
    """Return one row for each record. If a measurement was repeated with the same seed, keep the last."""
    frame = pd.DataFrame(map(asdict, records)).astype({"value": float})
    return frame.drop_duplicates([*ROW_KEYS, "system", "metric", "seed"], keep="last")


def describe_environment(environment: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    return (
        f"CPU: {environment['cpu']}. Threads: {environment['n_threads']}. "
        f"GPU: {environment['gpu'] or 'none'}. Commit: {environment['commit'] or 'unknown'}. "
        f"Versions: {versions}."
    )


def iter_case_tables(frame: pd.DataFrame) -> Iterator[Table]:
    """Yield each case's means over the seeds.

    A metric that several systems have gets a table with a column for each system. The remaining metrics of
    a system share one table.
    """
    row_keys = ["variant", "dataset"]
    for case, case_frame in frame.groupby("case", sort=False):
        is_compared = case_frame.groupby("metric")["system"].transform("nunique") > 1
        for metric, metric_frame in case_frame[is_compared].groupby("metric", sort=False):
            yield f"{case}: {metric}", pivot_means(metric_frame, row_keys, "system")
        for system, system_frame in case_frame[~is_compared].groupby("system", sort=False):
            yield f"{case}: {system}", pivot_means(system_frame, row_keys, "metric")


def render_table(table: pd.DataFrame) -> str:
    """Render `table` with its index as the first columns. Columns without any value are omitted."""
    cells = table.reset_index().map(format_cell)
    cells = cells.loc[:, (cells != "").any()]
    header, *body = (f"| {' | '.join(row)} |" for row in [cells.columns, *cells.to_numpy()])
    separator = "|---" * len(cells.columns) + "|"
    return "\n".join([header, separator, *body])


def format_cell(value: str | float) -> str:
    """Format a number with four significant digits, or with all of its integer digits if it has more."""
    if isinstance(value, str):
        return value.replace("|", r"\|")
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
