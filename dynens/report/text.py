"""Number formatting and HTML template rendering."""

from math import isfinite, isnan
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dynens.metrics.functions import format_metric_name
from dynens.utils.files import open_atomic
from dynens.utils.text import escape_control_characters

SCALE_DEPENDENT_METRICS = {"cost", "mae", "mse", "rmse"}


def format_score(value: float | None, metric: str, significant_digits: int = 4) -> str:
    """Format a score with four decimals or, if it is large or scale-dependent, with `significant_digits`.

    >>> format_score(0.5, "auc"), format_score(None, "auc")
    ('0.5000', 'n/a')
    >>> format_score(54321.0, "rmse"), format_score(2e-9, "rmse")
    ('54,321', '2.000e-09')
    """
    if value is None or isnan(value):
        return "n/a"
    if metric not in SCALE_DEPENDENT_METRICS and abs(value) < 100:
        return f"{value:.4f}"
    # In this range, an integer is no longer than scientific notation.
    if 10 ** (significant_digits - 1) <= abs(value) < 10 ** (significant_digits + 3):
        return f"{value:,.0f}"
    return f"{value:#.{significant_digits}g}".rstrip(".")


def format_std(value: float | None, metric: str) -> str:
    """Format a standard deviation, to be printed after its mean.

    >>> format_std(0.0123, "auc"), format_std(3.14, "rmse"), format_std(None, "auc")
    ('± 0.0123', '± 3.1', '')
    """
    return "" if value is None or isnan(value) else f"± {format_score(value, metric, significant_digits=2)}"


def format_percent(fraction: float) -> str:
    """Format a fraction as a percentage, with one decimal near 0% and 100%.

    >>> format_percent(0.456), format_percent(0.0123), format_percent(0.999), format_percent(0)
    ('46%', '1.2%', '99.9%', '0%')
    """
    return f"{fraction:.1%}" if 0 < fraction < 0.1 or 0.99 < fraction < 1 else f"{fraction:.0%}"


def _escape_template_value(value: Any) -> Any:
    """Escape the control characters in a value, unless it is markup. `autoescape` escapes the HTML."""
    return value if hasattr(value, "__html__") else escape_control_characters(value)


JINJA_ENVIRONMENT = Environment(
    loader=PackageLoader("dynens.report"),
    autoescape=True,
    finalize=_escape_template_value,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
JINJA_ENVIRONMENT.filters |= {"format_metric": format_metric_name, "format_count": "{:,}".format}
JINJA_ENVIRONMENT.tests["finite"] = isfinite


def render_template(template_name: str, path: Path, /, **context: Any) -> None:
    """Render a file in templates/ with the variables in `context`, and write it atomically to `path`."""
    with open_atomic(path) as file:
        file.write(JINJA_ENVIRONMENT.get_template(template_name).render(context).encode())
