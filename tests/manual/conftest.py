import sys

import pytest


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to an empty directory with its own cache, and run a sweep's jobs in this process."""
    # A subprocess for each job would take seconds to start, and would not inherit a test's patches.
    monkeypatch.setattr("dynens.cli.processes.run_in_subprocess", lambda job, *args, **_: job(*args))
    monkeypatch.setattr(sys, "argv", [])  # so that it is restored
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("COLUMNS", "110")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path
