"""Progress bars and status messages. They are hidden unless the command line enables the display."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf
from typing import TYPE_CHECKING

from dynens.utils.text import escape_control_characters

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def enable_display(console: Console) -> Iterator[None]:
    """Render the progress bars and messages of this block on `console`."""
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeElapsedColumn,
        TimeRemainingColumn,
    )

    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        # The default window of 30 s would give no time remaining when a step takes longer than that.
        speed_estimate_period=inf,
    )
    with display:
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


@contextmanager
def show_bar(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a progress bar during the block, and yield a function that advances it by one step.

    Args:
        total: the number of steps. None: unknown, so that the bar shows no time remaining.
    """
    display = _display.get()
    if display is None:
        yield lambda: None
        return
    task_id = display.add_task(description, total=total)
    # rich estimates the speed between calls to `advance`. This call makes the first step count.
    display.advance(task_id, 0)
    try:
        yield lambda: display.advance(task_id)
    finally:
        display.remove_task(task_id)


def print_message(message: str) -> None:
    """Print `message` as one line of plain text above the bars, if the display is enabled."""
    display = _display.get()
    if display is not None:
        display.console.print(
            escape_control_characters(message), markup=False, highlight=False, emoji=False, soft_wrap=True
        )


def emit_warning(message: str) -> None:
    """Print `message` if the display is enabled, and otherwise issue it as a UserWarning."""
    if _display.get() is None:
        warnings.warn(message, stacklevel=3)
    else:
        print_message(message)
