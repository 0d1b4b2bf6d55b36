"""The one rule for whether a result is stale, which DVC, the flows' cache and retraining share.

A stage's result stands while its input data and its *basis* are the same. The basis is the code that the stage can
reach, the versions of the libraries which that code imports, and the options and files that the plan gives it.
"""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from importlib.metadata import packages_distributions, version
from typing import Any

from ccn_tasks import storage
from ccn_tasks.pipeline import stages
from ccn_tasks.pipeline.imports import reach
from ccn_tasks.pipeline.stages import Plan

STAGES = ("validate", "prepare", "train", "evaluate", "export", "score")
# A study's other keys count for every stage that reads the study, so a new key is never overlooked.
_COUNTED_APART = {"table", "cohort", "expectations", "settings", "repetitions"}
_CHANGE_NO_RESULT = {"dask", "operations"}


def basis(stage: str, plan: Plan) -> dict[str, Any]:
    """All that decides a stage's result, apart from the table and the results of earlier stages."""
    return {"options": _options(stage, plan)} | code(getattr(stages, stage))


@cache
def code(function: Callable[..., Any]) -> dict[str, dict[str, str]]:
    """The hash of each file that a function can reach, and the version of each library."""
    found = reach(function)
    libraries = {name for module in found.libraries for name in _distributions().get(module, ())}
    return {
        "files": {name: storage.digest(found.files[name]) for name in sorted(found.files)},
        "libraries": {name: version(name) for name in sorted(libraries)},
    }


def _options(stage: str, plan: Plan) -> dict[str, Any]:
    study = plan.study
    if stage == "train":  # how many repetitions there are does not change any one of them
        return asdict(plan.settings)
    if study is None:
        return {"benchmark": plan.source, "first_seed": plan.first_seed}
    if stage == "export":
        return {"expectations": _content(study.expectations)}
    keys = study.model_dump(mode="json", exclude=_COUNTED_APART | _CHANGE_NO_RESULT)
    return keys | {"cohort": _content(study.cohort)} if stage == "score" else keys


def _content(location: str | None) -> str | None:
    if location is None:
        return None
    if not storage.exists(location):  # the stage that needs the file reports this
        return "missing"
    with storage.fetched(location) as path:
        return storage.digest(path)


_distributions = cache(packages_distributions)
