"""A hash of a user's module and of every module that it imports, directly or indirectly.

Imports are read from the source, so those inside a function count before it has run, and nothing is imported.
"""

import ast
import dis
import hashlib
import inspect
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

SITE_DIRECTORY_NAMES = ("site-packages", "dist-packages")
IMPORT_FUNCTION_NAMES = ("import_module", "__import__")
PARSED_SOURCE_CACHE_SIZE = 1024

# By module name: the spec of the loaded module, which a reload replaces, and the first hash of its file.
_first_file_hashes: dict[str, tuple[ModuleSpec | None, str]] = {}


class _ParsedSource(NamedTuple):
    """What a source file defines.

    Attributes:
        imported_names: absolute names, some of which may be attributes and not modules.
        constants: the scalar literals that it assigns to upper-case global names.
    """

    imported_names: frozenset[str] = frozenset()
    code_objects: frozenset[CodeType] = frozenset()
    constants: tuple[tuple[str, Any], ...] = ()


def hash_user_code(module_name: str) -> str:
    """Hash the module `module_name`, the user's modules that it depends on, and its libraries' versions."""
    versions: dict[str, list[Any]] = {}
    visited_names = set()
    pending = [(module_name, sys.modules.get(module_name))]
    while pending:
        name, module = pending.pop()
        if name in visited_names:
            continue
        visited_names.add(name)
        path = _find_module_path(name, module)
        if name != module_name and _is_library(name, path):
            package_name = name.partition(".")[0]
            versions[package_name] = versions.get(package_name) or _get_package_version(package_name)
            continue

        if path is not None:
            content = path.read_bytes()
            package_name = name if path.stem == "__init__" else name.rpartition(".")[0]
            # With `python -m`, the name is __main__.
            package_name = getattr(module, "__package__", None) or package_name
            source = _parse_source(content, package_name) if path.suffix == ".py" else _ParsedSource()
            file_hash = hashlib.sha256(content).hexdigest()
            versions[name] = [file_hash, *_describe_stale_code(name, module, file_hash, source)]
            imported_names = set(source.imported_names)
        else:
            # A notebook has no source file.
            imported_names = _list_bytecode_imports(module) if module else set()
        # Importing a module also runs its parent package.
        imported_names.add(name.rpartition(".")[0])
        pending += [(imported, sys.modules.get(imported)) for imported in imported_names if imported]
        pending += _list_referenced_modules(module) if module else []
    return hashlib.sha256(repr(sorted(versions.items())).encode()).hexdigest()


def _find_module_path(name: str, module: ModuleType | None) -> Path | None:
    """Return the file of the loaded `module`, or else the file that importing `name` would load."""
    if module is not None:
        filename = getattr(module, "__dict__", {}).get("__file__")
    else:
        spec = _find_spec_without_import(name)
        filename = spec and spec.origin
    return Path(filename) if filename and Path(filename).is_file() else None


def _find_spec_without_import(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent_name, _, child_name = name.rpartition(".")
    if not parent_name:
        return find_spec(name)
    # `find_spec` would import the parent.
    parent_spec = _find_spec_without_import(parent_name)
    if parent_spec is None or not parent_spec.submodule_search_locations:
        return None
    return PathFinder.find_spec(child_name, list(parent_spec.submodule_search_locations))


def _is_library(name: str, path: Path | None) -> bool:
    """Return whether the module belongs to dynens, to Python or to an installed package."""
    package_name = name.partition(".")[0]
    if package_name == "dynens":
        return True
    # An attribute or a compiled submodule has no file of its own.
    path = path or _find_module_path(package_name, sys.modules.get(package_name))
    is_installed = path is not None and any(part in SITE_DIRECTORY_NAMES for part in path.parts)
    return is_installed or is_standard_module(package_name, path)


def is_standard_module(package_name: str, path: Path | None) -> bool:
    """Return whether the module at `path` is in the standard library. A built-in module has no path."""
    return package_name in sys.stdlib_module_names and (
        path is None or path.is_relative_to(sysconfig.get_path("stdlib"))
    )


def _get_package_version(package_name: str) -> list[Any]:
    """Return a version that does not depend on whether the package has been imported yet."""
    path = _find_module_path(package_name, sys.modules.get(package_name))
    if path is None:
        return []
    installed = distributions(name=package_name, path=[str(path.parent), str(path.parent.parent)])
    return [hashlib.sha256(path.read_bytes()).hexdigest(), *(item.version for item in installed)]


@lru_cache(PARSED_SOURCE_CACHE_SIZE)
def _parse_source(content: bytes, package_name: str) -> _ParsedSource:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(content)
            code = compile(tree, "<source>", "exec", dont_inherit=True)
    except SyntaxError:
        return _ParsedSource()

    imported_names = set()
    for node in ast.walk(tree):
        for name in _list_node_imports(node):
            # A relative import outside a package cannot succeed.
            with suppress(ImportError):
                imported_names.add(resolve_name(name, package_name))
    constants = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(value)) | ast.AnnAssign(
                ast.Name(name), _, ast.Constant(value)
            ) if name.isupper():
                constants[name] = value
    return _ParsedSource(frozenset(imported_names), frozenset(_walk_code(code)), tuple(constants.items()))


def _list_node_imports(node: ast.AST) -> list[str]:
    """Return the names that one node imports. A relative name starts with dots."""
    match node:
        case ast.Import(aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module_name, aliases, level):
            dots = "." * level
            prefix = f"{dots}{module_name}." if module_name else dots
            # `hash_user_code` visits the parent of each name, which is the module itself.
            return [prefix + alias.name for alias in aliases]
        case ast.Call(
            ast.Name(function_name) | ast.Attribute(_, function_name), [ast.Constant(str(name)), *_]
        ):
            return [name] if function_name in IMPORT_FUNCTION_NAMES else []
    return []


def _list_bytecode_imports(module: ModuleType) -> set[str]:
    """Return the names that the functions and methods of `module` import."""
    imported_names = set()
    module_name = ""
    for function in _iter_functions(module):
        for code in _walk_code(function.__code__):
            for instruction in dis.get_instructions(code):
                if instruction.opname == "IMPORT_NAME":
                    module_name = instruction.argval
                    imported_names.add(module_name)
                elif instruction.opname == "IMPORT_FROM":
                    imported_names.add(f"{module_name}.{instruction.argval}")
    return imported_names


def _list_referenced_modules(module: ModuleType) -> list[tuple[str, ModuleType | None]]:
    """Return the user's modules that the globals of `module` come from, however they were imported."""
    references = []
    for value in list(vars(module).values()):
        if issubclass(type(value), type | FunctionType):
            value = sys.modules.get(value.__module__)
        if not issubclass(type(value), ModuleType):
            continue
        name = vars(value).get("__name__", "")
        # A package gains a submodule as an attribute when any other code imports it.
        is_submodule = name.startswith(f"{module.__name__}.")
        path = _find_module_path(name, value)
        if path is not None and not is_submodule and not _is_library(name, path):
            references.append((name, value))
    return references


def _describe_stale_code(
    name: str, module: ModuleType | None, file_hash: str, source: _ParsedSource
) -> list[Any]:
    """Describe how the loaded `module` differs from its file, as after an edit without a reload.

    Without this, results of the old code would be stored under the key of the new code.
    """
    if module is None:
        return []
    spec = vars(module).get("__spec__")
    if name not in _first_file_hashes or _first_file_hashes[name][0] is not spec:
        _first_file_hashes[name] = (spec, file_hash)
    _, first_hash = _first_file_hashes[name]
    differences: list[Any] = [] if first_hash == file_hash else [first_hash]

    for constant_name, value in source.constants:
        loaded_value = vars(module).get(constant_name, value)
        if isinstance(loaded_value, int | float | str | None) and loaded_value != value:
            differences.append((constant_name, loaded_value))
    for function in _iter_functions(module):
        if function.__code__.co_filename == module.__file__ and function.__code__ not in source.code_objects:
            for code in _walk_code(function.__code__):
                literals = [value for value in code.co_consts if not isinstance(value, CodeType)]
                differences.append((code.co_code, code.co_names, literals))
    return differences


def _iter_functions(module: ModuleType) -> Iterator[FunctionType]:
    """Yield the functions that `module` defines, and the methods of its classes."""
    for value in list(vars(module).values()):
        members = vars(value).values() if issubclass(type(value), type) else [value]
        for member in members:
            if type(member) in (FunctionType, staticmethod, classmethod):
                function = inspect.unwrap(member)
                if isinstance(function, FunctionType) and function.__module__ == module.__name__:
                    yield function


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code objects that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)
