"""Warnings about the user's input, attributed to the user's own code."""

import contextlib
import os
import warnings
from pathlib import Path

# A warning is attributed to the first caller outside dynens and its `contextmanager` decorators.
_INTERNAL_PATH_PREFIXES = (f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__.removesuffix(".py"))


class InputWarning(UserWarning):
    """Values in `X` or `outputs` may make the predictions worse than the user expects."""


def warn_about_input(message: str) -> None:
    warnings.warn(message, InputWarning, skip_file_prefixes=_INTERNAL_PATH_PREFIXES)
