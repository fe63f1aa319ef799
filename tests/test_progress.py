from io import StringIO

import pytest
from rich.console import Console

from dynens.utils import progress


class FakeTerminal:
    """A terminal console that writes to a buffer, with a clock that the test sets."""

    def __init__(self):
        self.seconds = 1.0
        self.buffer = StringIO()
        self.console = Console(
            file=self.buffer,
            force_terminal=True,
            force_interactive=True,
            color_system=None,
            width=100,
            get_time=lambda: self.seconds,
            _environ={"TERM": "xterm"},
        )

    def read_bar_fields(self):
        """Return the count and the times of the bar that was drawn last."""
        # Adding a bar redraws all bars at once, instead of at the next timed refresh.
        with progress.show_bar("redraw"):
            lines = self.buffer.getvalue().splitlines()
        last_line = next(line for line in reversed(lines) if "Splits" in line)
        return [field for field in last_line.partition("Splits")[2].split() if field[-1] not in "━╸╺"]


@pytest.fixture
def terminal():
    return FakeTerminal()


@pytest.mark.parametrize(
    ("seconds_per_step", "n_steps", "expected"),
    [
        (2, 0, ["0/10", "0:00:00", "-:--:--"]),
        (2, 1, ["1/10", "0:00:02", "0:00:18"]),
        (2, 4, ["4/10", "0:00:08", "0:00:12"]),
        # These steps are longer than rich's default window for estimating the speed.
        (64, 3, ["3/10", "0:03:12", "0:07:28"]),
    ],
)
def test_bar_shows_count_elapsed_time_and_remaining_time(seconds_per_step, n_steps, expected, terminal):
    with progress.enable_display(terminal.console), progress.show_bar("Splits", total=10) as advance:
        for _ in range(n_steps):
            terminal.seconds += seconds_per_step
            advance()
        assert terminal.read_bar_fields() == expected


def test_bar_without_total_shows_count_and_elapsed_time(terminal):
    with progress.enable_display(terminal.console), progress.show_bar("Splits") as advance:
        terminal.seconds += 2
        advance()
        assert terminal.read_bar_fields() == ["1/?", "0:00:02"]


def test_bars_and_messages_are_hidden_without_display(capsys):
    with progress.show_bar("Splits", total=2) as advance:
        advance()
        progress.print_message("message")
    assert capsys.readouterr() == ("", "")


@pytest.mark.filterwarnings("error")
def test_warning_is_printed_with_display_and_issued_without(terminal):
    with progress.enable_display(terminal.console):
        progress.emit_warning("low memory")
    assert "low memory" in terminal.buffer.getvalue()
    with pytest.warns(UserWarning, match="low memory"):
        progress.emit_warning("low memory")
