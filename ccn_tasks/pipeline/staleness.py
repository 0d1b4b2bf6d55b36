"""Finding the code that a stage's result depends on. The flows' cache and retraining use its hash in their keys.

dvc.yaml lists the same files as dependencies, and a test checks that the two agree.
"""

import sys
from functools import cache
from importlib.metadata import packages_distributions, version
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import grimp

from ccn_tasks import storage

PACKAGE = "ccn_tasks"
# These stages start from the prepared table. The code that reads users' files can change their results only by
# changing that table, though the modules that they use import it.
READ_NO_USER_FILE = ("train", "export")


class Dependencies(NamedTuple):
    """What a stage's module imports, directly or not."""

    files: dict[str, Path]  # of this package, by a name that is the same wherever it is installed
    libraries: set[str]  # by the names that they are imported under


def dependencies(stage: str) -> Dependencies:
    """Return the source files that a stage imports, directly or not, their data files, and the libraries they use."""
    graph = grimp.build_graph(
        PACKAGE, include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    if stage in READ_NO_USER_FILE:
        for reader in graph.find_descendants(f"{PACKAGE}.data.files"):
            graph.remove_module(reader)
    start = f"{PACKAGE}.pipeline.stages.{stage}"
    modules = graph.find_upstream_modules(start) | {start}
    ours = {module for module in modules if module.partition(".")[0] == PACKAGE}
    paths = {module: _source(module) for module in ours}
    packages = {module.rpartition(".")[0] for module in ours - {PACKAGE}}
    if f"{PACKAGE}.data.validation" in packages:  # which opens the shipped suites by name
        packages.add(f"{PACKAGE}.expectations")
    for package in packages:
        paths |= {f"{package}/{path.name}": path for path in _data_files(package)}
    return Dependencies(paths, modules - ours - sys.stdlib_module_names)


@cache
def code_version(stage: str) -> dict[str, dict[str, str]]:
    """Return the hash of each file that a stage depends on, and the installed version of each library that it uses."""
    used = dependencies(stage)
    libraries = {name for module in used.libraries for name in _distributions().get(module, ())}
    return {
        "files": {name: storage.digest(used.files[name]) for name in sorted(used.files)},
        "libraries": {name: version(name) for name in sorted(libraries)},
    }


def _source(module: str) -> Path:
    path = Path(str(files(PACKAGE))).joinpath(*module.split(".")[1:])
    return path / "__init__.py" if (path / "__init__.py").exists() else path.with_suffix(".py")


def _data_files(package: str) -> list[Path]:
    folder = Path(str(files(package)))
    return [path for pattern in ("*.csv", "*.json", "*.html") for path in folder.glob(pattern)]


_distributions = cache(packages_distributions)
