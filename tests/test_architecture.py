"""Rules for the source that the import contracts in pyproject.toml cannot express."""

import ast
from pathlib import Path

import dynens
from dynens.fusion import METHODS, Fusion

PACKAGE_DIRECTORY = Path(dynens.__file__).parent


def list_subclasses(cls):
    return [descendant for child in cls.__subclasses__() for descendant in (child, *list_subclasses(child))]


def test_only_the_fusion_package_tests_which_method_it_has():
    classes = [*METHODS.values(), *list_subclasses(Fusion)]
    class_names = {cls.__name__ for cls in classes if cls.__module__.startswith("dynens.")}
    violations = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}:{node.lineno}"
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if not path.is_relative_to(PACKAGE_DIRECTORY / "fusion")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) == "isinstance"
        and class_names & {ast.unparse(name).rpartition(".")[2] for name in ast.walk(node.args[1])}
    ]
    assert {"Gate", "Cascade"} <= class_names
    assert violations == []
