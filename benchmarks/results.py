"""Measurements kept on disk, so that a long run can be stopped and resumed, and the peers run once."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from ccn_tasks.storage import read_json, to_json, write_json

KEY = ["set", "case", "method"]


def kept(folder: Path, name: str, measure: Callable[[], Any]) -> Any:
    """One measurement, in a file of its own."""
    path = folder / f"{name}.json"
    if not path.exists():
        write_json(path, measure())
    return read_json(path)


class Ledger:
    """Many small measurements, a line for each set, case and method."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def lines(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.path.read_text().splitlines()] if self.path.exists() else []

    def add(self, key: tuple, result: dict[str, Any]) -> None:
        line = json.loads(
            to_json(dict(zip(KEY, key, strict=True)) | result), parse_float=lambda x: float(f"{float(x):.5g}")
        )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def done(self) -> set[tuple]:
        return {tuple(line[name] for name in KEY) for line in self.lines()}

    def table(self, name: str) -> pd.DataFrame:
        """One set's lines, by method and case."""
        found = pd.DataFrame([line for line in self.lines() if line["set"] == name] or {field: [] for field in KEY})
        return found.drop(columns="set").set_index(["method", "case"])
