from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--shared", type=Path, help="a directory with public datasets in data/ and files/")


@pytest.fixture(scope="session")
def shared(request):
    """The directory that the --shared option names."""
    directory = request.config.getoption("--shared")
    if directory is None:
        pytest.skip("requires --shared=DIRECTORY")
    return directory.resolve()
