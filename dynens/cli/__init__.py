"""The `dynens` command."""

import atexit
import functools
import gc
import os
import sys
from collections.abc import Callable
from importlib import import_module

from dynens.utils import VERSION
from dynens.utils.memory import GPUMemoryError
from dynens.utils.text import escape_multiline_text

# Errors that the user can correct. They are reported without a traceback.
INPUT_ERRORS = (ValueError, OSError, ImportError, MemoryError)
SIGINT_EXIT_CODE = 130

COMMANDS = {
    "train": "fit and evaluate a pool and a method: dynens train model=neighbor_acc",
    "predict": "predict new rows: dynens predict RUN/model new.csv -o predictions.csv",
    "compare": "compare the runs of a sweep: dynens compare SWEEP",
    "cache": "show the cache's location and size, or clear it",
}
USAGE = "\n".join(
    [
        "usage: dynens COMMAND [ARGUMENTS]\n\nFuse several models row by row.\n",
        *(f"  {name:9}{description}" for name, description in COMMANDS.items()),
        "\nEach command has its own --help.",
    ]
)


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
    elif command == "--version":
        print(VERSION)
    elif command in COMMANDS:
        exit_on_bad_input(lambda: import_module(f"dynens.cli.{command}").main(arguments))
    else:
        sys.exit(f"error: unknown command {command!r}. Choose from {', '.join(COMMANDS)}.")


# Cached because a sweep's worker process runs many jobs, whose garbage must not be frozen.
@functools.cache
def import_and_freeze_gc(module_name: str) -> None:
    """Import a module, and exclude all objects that exist afterwards from garbage collection.

    torch and the other libraries create half a million objects, which the collector would otherwise
    traverse repeatedly, and several more times at exit.
    """
    gc.collect()
    gc.disable()
    try:
        import_module(module_name)
        gc.freeze()
    finally:
        gc.enable()
    atexit.register(_unfreeze_gc_for_triton)


def _unfreeze_gc_for_triton() -> None:
    """Unfreeze at exit if Triton, part of torch's CUDA build, is loaded: it prints every leaked object."""
    if "triton" in sys.modules:
        gc.unfreeze()


def exit_on_bad_input[T](command: Callable[[], T]) -> T:
    """Call `command`. On an input error, exit with its message, or re-raise if DYNENS_TRACEBACK is set."""
    try:
        return command()
    except KeyboardInterrupt:
        sys.exit(SIGINT_EXIT_CODE)
    except INPUT_ERRORS as error:
        if os.environ.get("DYNENS_TRACEBACK"):
            raise
        sys.exit(f"error: {escape_multiline_text(format_input_error(error))}")


def format_input_error(error: BaseException) -> str:
    """Return the message to show for one of INPUT_ERRORS."""
    if isinstance(error, MemoryError) and not isinstance(error, GPUMemoryError):
        remedy = "Use fewer rows or columns, lower n_jobs, or raise the memory limit."
        return f"Out of memory. {remedy} {error}".strip()
    return str(error) or type(error).__name__
