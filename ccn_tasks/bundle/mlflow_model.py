"""Saving a bundle as an MLflow model that is loaded from code, with no pickle."""

import json
import warnings
from dataclasses import asdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ccn_tasks import scratch, storage
from ccn_tasks.bundle.manifest import MANIFEST, SUITE, read_checked
from ccn_tasks.bundle.policy_file import POLICY
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.validation.streaming import StreamingChecks
from ccn_tasks.decision.expressions.scope import Vocabulary
from ccn_tasks.decision.policy import Policy, labels_unseen
from ccn_tasks.decision.request import Request
from ccn_tasks.errors import SetupError, quote
from ccn_tasks.storage import Location

if TYPE_CHECKING:
    from mlflow.models import ModelSignature

    from ccn_tasks.bundle.scorer import Bundle

# The packages in requirements-scoring.txt, which is not installed with ccn-tasks. A test keeps the two lists equal.
LIGHT_INSTALL = (
    "filelock",
    "fsspec",
    "ml-dtypes",
    "numpy",
    "onnx",
    "onnxruntime",
    "openpyxl",
    "pandas",
    "psutil",
    "pyarrow",
    "pyreadstat",
    "python-calamine",
    "scipy",
    "sqlalchemy",
    "tqdm",
)
_PACKAGE = Path(__file__).parents[1]
_MARK = Path("artifacts", "bundle", MANIFEST)  # only a folder that has this is ever replaced
_TYPES = {"b": "boolean", "i": "long", "f": "double"}


def require_mlflow() -> None:
    """Raise SetupError if MLflow, an optional extra, is not installed."""
    if not find_spec("mlflow"):
        raise SetupError('MLflow needs the "mlflow" extra of ccn-tasks, which is not installed.')


def save(bundle: "Bundle", location: Location, request: Request) -> None:
    """Atomically write an MLflow model that decides as `request` asks, with no wider permissions than the bundle."""
    require_mlflow()
    import mlflow.pyfunc

    target = _replaceable(location)
    policy = bundle.policy.overridden_by(Policy.of(request))
    stored_policy = policy.to_json()
    signature = _signature(bundle, request)
    options = {name: value for name, value in asdict(request).items() if name not in stored_policy}
    if any(map(callable, options["rule"].values() if isinstance(options["rule"], dict) else [options["rule"]])):
        raise SetupError("Only an expression can be kept in an MLflow model, but the rule is a Python function.")
    bundle.scoring(request, 0).goal.refuse_budget("a served model")
    with scratch.folder(target.parent) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*An input example was not provided")  # an example would expose a row
        _write_bundle(bundle, stored_policy, folder / "bundle")
        mlflow.pyfunc.save_model(
            folder / "model",
            python_model=Path(__file__).with_name("mlflow_code.py"),
            artifacts={"bundle": str(folder / "bundle")},
            code_paths=[str(_PACKAGE)],  # ccn-tasks is not published, so the model carries a copy
            signature=signature,
            pip_requirements=[
                f"mlflow-skinny=={mlflow.__version__}",
                *(f"{name}=={version(name)}" for name in LIGHT_INSTALL),
            ],
            model_config=json.loads(storage.to_json(options)),
            metadata={"bundle_hash": bundle.manifest["hash"]},
            uv_project_path=folder,  # otherwise MLflow would copy the lock file of a project in the working folder
        )
        storage.restrict(folder / "model", bundle.location)
        if target.exists():
            target.rename(folder / "replaced")
        (folder / "model").rename(target)


def _replaceable(location: Location) -> Path:
    if (target := storage.local_path(location)) is None:
        raise SetupError("An MLflow model must be written to a local folder. Write it there, then log it to MLflow.")
    is_free = not target.exists() or (target.is_dir() and not any(target.iterdir()))
    if not is_free and not ((target / "MLmodel").exists() and (target / _MARK).exists()):
        raise SetupError(
            f"The output {quote(location)} would replace something that is not a bundle's MLflow model. Choose "
            "another name, or delete it first."
        )
    return target.resolve()


def _write_bundle(bundle: "Bundle", policy: dict[str, Any], folder: Path) -> None:
    folder.mkdir()
    for name in bundle.manifest["files"]:
        (folder / name).write_bytes(read_checked(bundle.location, bundle.manifest, name))
    for name, content in {MANIFEST: bundle.manifest, SUITE: bundle.suite, POLICY: policy}.items():
        storage.write_json(folder / name, content)


def _signature(bundle: "Bundle", request: Request) -> "ModelSignature":
    """Return the MLflow signature: the columns that `decide` reads, and the columns that it returns.

    An input may be of any type, since `decide` checks it. MLflow's own types would refuse whole numbers for a double,
    and pandas' categories for text.
    """
    from mlflow.models import ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, Schema

    scoring = bundle.scoring(request, 0)
    for note in labels_unseen(scoring.goal, Vocabulary.of_model(bundle)):
        warnings.warn(note, stacklevel=4)
    required = dict.fromkeys(bundle.encoder.names, True)
    for name in (*scoring.goal.columns, *StreamingChecks.of(scoring.suite).columns):
        required[Header(required).get(name) or name] = True
    if id_column := bundle.id if request.id is None else request.id:
        required.setdefault(id_column, request.id is not None)
    scores, _ = scoring.score_all(pd.DataFrame(columns=list(required), dtype="str"))
    inputs = [ColSpec(AnyType(), name, required=is_required) for name, is_required in required.items()]
    outputs = [
        ColSpec(AnyType(), name, required=False)
        if name == id_column
        else ColSpec(_TYPES.get(kind.kind, "string"), name)
        for name, kind in scores.dtypes.items()
    ]
    return ModelSignature(Schema(list(inputs)), Schema(list(outputs)))
