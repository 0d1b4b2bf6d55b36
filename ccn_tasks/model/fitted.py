"""A trained model, and its form as bytes between the training and export stages."""

import io
import json
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.arrays import NUMPY, A, InferenceOps
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.categories import Category
from ccn_tasks.data.study.encoding import Encoder
from ccn_tasks.data.study.numbers import Number
from ccn_tasks.model.calibration import Calibration
from ccn_tasks.model.layers import Dense, Embedding, Piecewise, Ranks
from ccn_tasks.model.mixtures import Family
from ccn_tasks.model.monotone import Architecture, Baseline, Monotone
from ccn_tasks.model.network import G, Network, PhiW, Table
from ccn_tasks.model.paper import Paper, Perceptron
from ccn_tasks.model.representation import Representation
from ccn_tasks.model.tensors import each_part, joined
from ccn_tasks.model.threads import one_thread
from ccn_tasks.model.wide import Wide
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.predictor import Cells, Members, Predictor
from ccn_tasks.outcome.restricting import restricted
from ccn_tasks.outcome.support import Support
from ccn_tasks.regression.levels import Levels
from ccn_tasks.regression.propensity import Propensity
from ccn_tasks.regression.terms import Terms
from ccn_tasks.settings import Settings

BLOCK, GRID_BLOCK = 1024, 1  # rows at a time, which keeps the work in the processor's cache


@dataclass
class Fitted(Predictor):
    encoder: Encoder
    support: Support
    arms: Arms
    members: Members
    representation: Representation
    architecture: Architecture
    settings: Settings
    study: dict[str, Any]
    teacher: "Fitted | None" = None

    def distilled_to(self, student: Architecture) -> "Fitted":
        members = Members(["distilled"], [1.0], 1, self.members.arm_rows)
        return replace(self, members=members, architecture=student, teacher=self)

    def forward(self, xp: InferenceOps[A], cells: dict[str, A]) -> tuple[list[Law], A]:
        """The whole model: each arm's law, and whether the training data can speak for each row under it."""
        rows = self.representation(xp, self.encoder, cells)
        return [restricted(law, self.support.horizon) for law in self.architecture.laws(xp, rows)], rows.supported

    def laws(self, cells: Cells) -> tuple[list[Law], np.ndarray]:
        rows, size = len(cells[self.encoder.names[0]]), GRID_BLOCK if isinstance(self.architecture, Paper) else BLOCK
        # A shape cannot be worked out from no rows, so an empty cohort borrows one.
        cells = cells if rows else {name: np.zeros(1, column.dtype) for name, column in cells.items()}
        blocks = (
            {name: column[at : at + size] for name, column in cells.items()} for at in range(0, max(rows, 1), size)
        )
        with one_thread():
            laws, supported = zip(*(self.forward(NUMPY, block) for block in blocks), strict=True)
        whole = [joined(by_block, 2) for by_block in zip(*laws, strict=True)]
        return [each_part(law, lambda part: part[..., :rows]) for law in whole], np.hstack(supported)[:, :rows]

    def chances(self, covariates: pd.DataFrame) -> np.ndarray:
        """Each row's propensities, as (rows, arms)."""
        return self.representation.rows(self.encoder, self.encoder.cells(covariates)).e.T

    def to_bytes(self) -> bytes:
        """Arrays and JSON, with no pickle."""
        arrays: dict[str, Any] = {}
        text = json.dumps(_packed(self, arrays))
        np.savez(file := io.BytesIO(), text=np.frombuffer(text.encode(), np.uint8), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Fitted":
        with np.load(io.BytesIO(content)) as arrays:
            return _unpacked(json.loads(arrays["text"].tobytes()), arrays)


_KINDS = {
    kind.__name__: kind
    for kind in (
        *(
            Fitted,
            Encoder,
            Number,
            Category,
            Support,
            Arms,
            Members,
            Settings,
            Representation,
            Levels,
            Propensity,
            Terms,
        ),
        *(Monotone, Family, Calibration, Baseline, Wide, Piecewise, Ranks, Embedding, Dense, Network, PhiW, G, Table),
        *(Paper, Perceptron),
    )
}


def _packed(value: Any, arrays: dict[str, Any]) -> list:
    """A kind and its content. Nothing but the kinds above is ever built from it."""
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = value
        return ["array", name]
    if isinstance(value, tuple):
        return ["tuple", [_packed(part, arrays) for part in value]]
    if type(value) in _KINDS.values():
        return [type(value).__name__, [_packed(getattr(value, field.name), arrays) for field in fields(value)]]
    return ["plain", value.item() if isinstance(value, np.generic) else value]


def _unpacked(packed: list, arrays: Any) -> Any:
    kind, content = packed
    if kind in ("array", "plain"):
        return arrays[content] if kind == "array" else content
    parts = tuple(_unpacked(part, arrays) for part in content)
    return parts if kind == "tuple" else _KINDS[kind](*parts)
