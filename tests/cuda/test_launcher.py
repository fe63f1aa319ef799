"""`python -m tests.cuda`, which runs a script or a module under the emulator."""

import sys

import pandas as pd
import pytest

from tests.cuda.__main__ import main

PROGRAM = """
import sys
import torch

if __name__ == "__main__":
    values = torch.ones(3, device="cuda")
    print(values.device, sys.argv[1:])
    if "--mix-devices" in sys.argv:
        values + torch.ones(3)
    sys.exit(3 if "--fail" in sys.argv else 0)
"""


@pytest.fixture(params=["script", "module"])
def program(request, tmp_path, monkeypatch):
    """The launcher's arguments that select `PROGRAM`."""
    path = tmp_path / "emulated_program.py"
    path.write_text(PROGRAM)
    monkeypatch.syspath_prepend(tmp_path)
    # The launcher overwrites sys.argv, which monkeypatch then restores.
    monkeypatch.setattr(sys, "argv", [])
    return [str(path)] if request.param == "script" else ["-m", path.stem]


def test_program_runs_on_emulated_cuda_with_its_arguments(program, capsys):
    main([*program, "suite", "-m"])
    assert capsys.readouterr().out.startswith("cuda:0 ['suite', '-m']\nEmulated CUDA:")


def test_violation_fails_a_program_that_exits_with_status_zero(program):
    with pytest.raises(SystemExit, match="mixed devices in add"):
        main([*program, "--mix-devices"])


def test_nonzero_exit_status_is_propagated(program):
    with pytest.raises(SystemExit, match=r"^3$"):
        main([*program, "--fail"])


@pytest.mark.parametrize("arguments", [[], ["-m"]])
def test_missing_program_prints_the_usage(arguments):
    with pytest.raises(SystemExit, match=r"^usage:"):
        main(arguments)


def test_gpu_benchmark_suite_runs_under_emulation(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    records_path = tmp_path / "records.jsonl"

    main(["-m", "benchmarks", "gpu", "--cases", "search", "--shrink", "500", "--output", str(records_path)])

    records = pd.read_json(records_path, lines=True)
    assert records.query("system == 'dynens' and metric == 'recall'").value.tolist() == [1, 1, 1, 1]
