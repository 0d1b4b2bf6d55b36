"""Each person's outcome distribution under each treatment, and the best treatment for their utility."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# These libraries report usage unless told otherwise, and read the switch when they start.
for _name, _value in {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "GX_ANALYTICS_ENABLED": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}.items():
    os.environ.setdefault(_name, _value)

if TYPE_CHECKING:
    from ccn_tasks.data.files.reading import read_table
    from ccn_tasks.data.files.writing import write_scores
    from ccn_tasks.errors import InputError
    from ccn_tasks.estimators import CCN, FCCN
    from ccn_tasks.operations.store import load

__version__ = "0.4.0"
__all__ = ["CCN", "FCCN", "InputError", "load", "read_table", "write_scores"]

# Imported on first use, so that scoring never waits for torch to be imported.
_HOMES = {
    "CCN": "estimators",
    "FCCN": "estimators",
    "InputError": "errors",
    "load": "operations.store",
    "read_table": "data.files.reading",
    "write_scores": "data.files.writing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
