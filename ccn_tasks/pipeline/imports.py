"""The files and libraries that a function of this package can reach, found by following its imports."""

import ast
import sys
from collections.abc import Callable, Iterator
from copy import copy
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

PACKAGE = "ccn_tasks"


class Reach(NamedTuple):
    files: dict[str, Path]  # by a name that is the same wherever the package is installed
    libraries: set[str]  # as they are imported


def reach(function: Callable[..., Any]) -> Reach:
    """The function's own file, the modules that it names, all that those import, and the data files beside them."""
    home = function.__module__
    modules: set[str] = set()
    waiting = set(_named_by(home, function.__name__))
    while waiting:
        modules.add(module := waiting.pop())
        waiting |= _imported_by(module) - modules
    found = {module: path for module in modules | {home} if (path := _source(module))}
    for package in [module for module, path in found.items() if path.name == "__init__.py"]:
        found |= {f"{package}/{path.name}": path for path in _data_files(found[package].parent)}
    outside = {module.partition(".")[0] for module in modules}
    return Reach(found, outside - sys.stdlib_module_names - {PACKAGE})


def _named_by(module: str, function: str) -> Iterator[str]:
    """The modules that a function imports or names, itself or through other definitions in its file."""
    definitions: dict[str, ast.AST] = {}
    for statement in _tree(module).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            definitions[statement.name] = statement
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                alone = copy(statement)
                alone.names = [alias]
                definitions[alias.asname or alias.name.partition(".")[0]] = alone
        else:
            assigned = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            definitions |= {node.id: statement for node in assigned if isinstance(node.ctx, ast.Store)}
    waiting = [definitions.pop(function)]
    while waiting:
        yield from _imports(definition := waiting.pop())
        names = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
        waiting += [definitions.pop(name) for name in names & set(definitions)]


@cache
def _imported_by(module: str) -> set[str]:
    parents = {module.rpartition(".")[0]} - {""}
    return parents | set(_imports(_tree(module))) if _source(module) else parents


def _imports(node: ast.AST) -> Iterator[str]:
    """Every name under a node that may be a module's. Text counts, since a package of data is opened by its name."""
    match node:
        case ast.Import(names=aliases):
            yield from (alias.name for alias in aliases)
        case ast.ImportFrom(module=module, names=aliases):
            yield from (f"{module}.{alias.name}" for alias in aliases)
        case ast.Constant(value=str(text)) if text.startswith(f"{PACKAGE}."):
            yield text
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _imports(child)


@cache
def _tree(module: str) -> ast.Module:
    path = _source(module)
    assert path
    return ast.parse(path.read_bytes())


@cache
def _source(module: str) -> Path | None:
    """The file of one of this package's modules, found without importing it."""
    top, *parts = module.split(".")
    if top != PACKAGE:
        return None
    folder = Path(str(files(PACKAGE)))
    # In a clone, flows/ and expectations/ lie beside the package, and are installed into it.
    for root in (folder, folder.parent) if parts[:1] in (["flows"], ["expectations"]) else (folder,):
        path = root.joinpath(*parts)
        for candidate in (path / "__init__.py", path.with_name(f"{path.name}.py")):
            if candidate.is_file():
                return candidate
    return None


def _data_files(folder: Path) -> list[Path]:
    others = (path for path in folder.iterdir() if path.is_file() and path.suffix != ".py")
    return [path for path in others if not path.name.startswith(".") and not path.name.endswith("~")]
