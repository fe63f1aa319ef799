"""The manual's links resolve, and the public docstrings document every parameter."""

import inspect
import re
from pkgutil import resolve_name

import pytest

import dynens
from tests.manual.pages import CODE_BLOCK, PAGES, ROOT, read_project_file

RELATIVE_LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")


def list_anchors(path):
    """Return the anchors that GitHub derives from the page's headings."""
    prose = CODE_BLOCK.sub("", path.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve_to_a_file_and_a_heading(page):
    for path, anchor in RELATIVE_LINK.findall(CODE_BLOCK.sub("", read_project_file(page))):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), f"{path} does not exist"
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor} does not exist"


def test_the_readme_links_to_every_page():
    readme = read_project_file("README.md")
    assert [page for page in PAGES if page != "README.md" and f"({page})" not in readme] == []


@pytest.mark.parametrize("name", [*dynens.__all__, "data.read_table", "evaluation.Protocol"])
def test_public_callables_document_every_parameter(name):
    public_object = resolve_name(f"dynens.{name}")
    members = inspect.getmembers(public_object) if inspect.isclass(public_object) else []
    public_members = [getattr(member, "fget", member) for key, member in members if not key.startswith("_")]
    for function in [public_object, *public_members]:
        if callable(function) and function.__module__.startswith("dynens"):
            assert function.__doc__, f"{function.__qualname__} has no docstring"
            documented_names = re.findall(r"^ +(\w+): ", function.__doc__, re.MULTILINE)
            undocumented_names = set(inspect.signature(function).parameters) - {"self", *documented_names}
            assert undocumented_names == set(), function.__qualname__
