"""Measurements kept as one file each, so that a long run can be stopped and resumed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ccn_tasks.storage import read_json, write_json


def kept(folder: Path, name: str, measure: Callable[[], Any]) -> Any:
    path = folder / f"{name}.json"
    if not path.exists():
        write_json(path, measure())
    return read_json(path)
