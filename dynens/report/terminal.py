"""Prints a result to a terminal. All strings are wrapped in `Text`, so rich parses no markup or emoji."""

from textwrap import fill

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dynens.evaluation.result import Result
from dynens.metrics.functions import format_metric_name
from dynens.report.scores import N_TOP_LEARNERS, ScoreCell, ScoreTable, build_score_table, describe_protocol
from dynens.utils.text import escape_control_characters

# Widths are in terminal cells.
COLUMN_SPACING = 2
MIN_NAME_WIDTH = 14
HEADER_WRAP_WIDTH = 9


def print_result(result: Result, console: Console) -> None:
    """Print the score table, the notes and the verdict."""
    scores = build_score_table(result, result.summary_metrics)
    console.print()
    console.print(_build_rich_table(scores, result.method, console.width), crop=False)
    print_line(f"Scores: {describe_protocol(result)}. * marks the best.", console, "dim")
    if scores.n_omitted_learners:
        note = f"Only the best {N_TOP_LEARNERS} learners are shown, and the one that the verdict names."
        print_line(note, console, "dim")
    for note in result.notes:
        print_line(note, console)
    console.print()
    print_line(result.verdict, console, "bold")


def print_line(line: str, console: Console, style: str = "") -> None:
    """Print a line, word-wrapped in a terminal. In a file or a pipe it stays on one line, for grep."""
    console.print(Text(escape_control_characters(line), style), soft_wrap=not console.is_terminal)


def _build_rich_table(scores: ScoreTable, method: str, max_width: int) -> Table:
    """Build a table that fits `max_width` if possible, and never truncates a number.

    If it is too wide, all metrics but the first lose their standard deviation, and then model names wrap.
    """
    model_labels = [_format_model_name(name) for models in scores.sections.values() for name in models]
    max_label_width = max(map(cell_len, [*scores.sections, *model_labels]))
    columns = [_build_column(scores, index, show_std=True) for index in range(len(scores.metrics))]
    if max_label_width + _measure_width(columns) > max_width:
        columns[1:] = [_build_column(scores, index, show_std=False) for index in range(1, len(columns))]
    name_width = min(max_label_width, max(max_width - _measure_width(columns), MIN_NAME_WIDTH))

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, COLUMN_SPACING - 1), pad_edge=False)
    table.width = name_width + _measure_width(columns)
    table.add_column("model", width=name_width, overflow="fold")
    for column in columns:
        table.add_column(column[0], justify="right", no_wrap=True)
    row_cells = zip(*(column[1:] for column in columns))
    styles = {"oracle": "italic", method: "bold cyan"}
    for heading, models in scores.sections.items():
        table.add_row(Text(heading, "dim"))
        for name in models:
            table.add_row(Text(_format_model_name(name)), *next(row_cells), style=styles.get(name, ""))
    return table


def _format_model_name(name: str) -> str:
    return f"  {escape_control_characters(name)}"


def _build_column(scores: ScoreTable, metric_index: int, show_std: bool) -> list[Text]:
    """Return one metric's header, followed by its cells."""
    cells = [row[metric_index] for models in scores.sections.values() for row in models.values()]
    std_width = max(len(cell.std) for cell in cells) if show_std else 0
    header = fill(
        format_metric_name(scores.metrics[metric_index]), width=HEADER_WRAP_WIDTH, break_long_words=False
    )
    return [Text(header), *(_format_cell(cell, std_width) for cell in cells)]


def _format_cell(cell: ScoreCell, std_width: int) -> Text:
    mean = Text(f"*{cell.mean}", "bold green") if cell.is_best else Text(cell.mean)
    return Text.assemble(mean, (cell.std.rjust(std_width + 1), "dim")) if std_width else mean


def _measure_width(columns: list[list[Text]]) -> int:
    widths = [max(len(line) for text in column for line in text.split()) for column in columns]
    return sum(widths) + COLUMN_SPACING * len(columns)
