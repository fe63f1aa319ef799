"""Run a script or a module on emulated CUDA devices.

python -m tests.cuda train.py model=neighbor_acc
python -m tests.cuda -m benchmarks SUITE
"""

import runpy
import sys

from tests.cuda.emulator import Emulator

USAGE = "usage: python -m tests.cuda (SCRIPT | -m MODULE) [ARGS...]"


def run_program(arguments):
    """Run `SCRIPT ARGS...` or `-m MODULE ARGS...` as `__main__`, with `sys.argv` as Python would set it."""
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as system_exit:
        # A program that calls sys.exit(0) must still be checked for violations.
        if system_exit.code not in (None, 0):
            raise


def main(arguments):
    if arguments in ([], ["-m"]):
        sys.exit(USAGE)
    with Emulator().activate() as emulator:
        run_program(arguments)
    print(
        f"Emulated CUDA: {emulator.graph_count} graphs, "
        f"peak memory {emulator.allocator.peak_bytes / 1e6:.0f} MB"
    )
    if emulator.violations:
        sys.exit(f"Violations: {dict(emulator.violations)}")


if __name__ == "__main__":
    main(sys.argv[1:])
