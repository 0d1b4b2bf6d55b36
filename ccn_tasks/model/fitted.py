"""A trained model, and its form as bytes between the training and export stages."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.arrays import NUMPY, Array, InferenceOps
from ccn_tasks.data.study.arms import Arms, DoseArms
from ccn_tasks.data.study.doses import Doses
from ccn_tasks.data.study.encodings.categories import Category
from ccn_tasks.data.study.encodings.encoding import AFTER, Encoder, count_rows
from ccn_tasks.data.study.encodings.numbers import Number
from ccn_tasks.model.compliers import Compliers
from ccn_tasks.model.extrapolation import Damping
from ccn_tasks.model.features.representation import Representation
from ccn_tasks.model.features.target_encoding import TargetEncoding
from ccn_tasks.model.learners.terms import Products, Units
from ccn_tasks.model.link import Link
from ccn_tasks.model.nn.g import G
from ccn_tasks.model.nn.layers import Dense, Piecewise
from ccn_tasks.model.nn.mixtures import Family
from ccn_tasks.model.nn.network import Network, Student
from ccn_tasks.model.nn.paper import Paper, Perceptron
from ccn_tasks.model.nn.surface import Surface
from ccn_tasks.model.nn.tensors import each_part, joined
from ccn_tasks.model.nn.trunk import Trunk
from ccn_tasks.model.periods import Periods
from ccn_tasks.model.stacks.propensity import THIN, THIN_DOSE
from ccn_tasks.model.threads import one_thread
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.predictor import Cells, Members, Predictor
from ccn_tasks.outcome.restricting import restricted
from ccn_tasks.outcome.support import Support
from ccn_tasks.settings import Settings

BLOCK = 1024  # rows at a time, which keeps the work in the processor's cache
GRID_BLOCK = 1  # the same for the paper's architecture, in which a row is a whole grid


@dataclass
class Fitted(Predictor):
    """A trained model. With the paper's architecture, `paper` gives the distributions and `network` the propensities.

    With several outcomes it is the model of the first, and holds the `further` ones, which share its encoder.
    """

    representation: Representation
    support: Support
    arms: Arms
    members: Members
    network: Network
    paper: Paper | None
    settings: Settings
    study: dict[str, Any]
    teacher: "Fitted | None" = None
    further: tuple["Fitted", ...] = ()
    copula: np.ndarray | None = None
    certain: np.ndarray | None = None  # for take-up: its value in each arm where it never varied, and else NaN
    compliers: Compliers | None = None

    def __post_init__(self) -> None:
        self.encoder = self.representation.encoder

    @property
    def supports(self) -> list[Support]:
        return [each.support for each in (self, *self.further)]

    def averaged(self) -> "Fitted":
        """Return a one-member model that averages these members, and keeps this one as `teacher` for intervals."""
        network = replace(self.network, student=self.network.student.averaged())
        return replace(
            self, members=replace(self.members, recipes=["distilled"], folds=1), network=network, teacher=self
        )

    def forward(
        self, xp: InferenceOps, cells: Mapping[str, Array], amounts: Sequence[Array] = ()
    ) -> tuple[list[Law], Array]:
        """Return each arm's law of this outcome, and an (arms, rows) mask of where the training data support it.

        For a dose, the `amounts` take the place of the arms. Each is (rows or 1,).
        """
        doses = self.arms.doses
        after = cells.get(AFTER)
        x, flags = self.representation(xp, cells if after is None else {**cells, AFTER: 0.0 * xp.nan_to_zero(after)})
        laws, e = self.network(xp, x, doses, amounts, after)
        if self.paper:
            laws = self.paper.laws(xp, x[: len(self.encoder.sources)])
        if self.certain is not None:
            laws = [
                law if np.isnan(value) else replace(law, mass=0.0 * law.mass + np.array([[1 - value], [value]]))
                for law, value in zip(laws, self.certain, strict=True)
            ]
        shares = self.network.student.shares[:, None]
        if doses:
            overlaps = xp.stack([_within_reach(xp, doses, dose, e / xp.single(shares)) for dose in amounts])
        else:
            overlaps = e >= THIN * shares
        return [restricted(law, self.support.horizon) for law in laws], (flags <= 0.0)[None] & overlaps

    def laws(self, cells: Cells) -> tuple[list[Law[np.ndarray]], np.ndarray]:
        laws, supported = zip(
            *(each._own_laws(cells, self.arms.amounts) for each in (self, *self.further)), strict=True
        )
        return self.joined(laws), np.all(supported, 0)

    def laws_at(self, cells: Cells, dose: np.ndarray) -> list[Law[np.ndarray]]:
        return [each._own_laws(cells, dose[None])[0][0] for each in (self, *self.further)]

    def _own_laws(self, cells: Cells, amounts: np.ndarray) -> tuple[list[Law[np.ndarray]], np.ndarray]:
        rows = count_rows(cells)
        # A shape cannot be worked out from no rows, so an empty cohort borrows one.
        cells = cells if rows else {name: np.zeros(1, column.dtype) for name, column in cells.items()}
        size = GRID_BLOCK if self.paper else BLOCK
        by_block = repeat(amounts) if amounts.shape[1] == 1 else np.split(amounts, range(size, rows, size), 1)
        with one_thread():
            answers = [
                self.forward(NUMPY, block, list(own))
                for block, own in zip(_blocks(cells, size), by_block, strict=False)
            ]
        laws, supported = zip(*answers, strict=True)
        whole = [joined(parts, 2) for parts in zip(*laws, strict=True)]
        return [each_part(law, lambda part: part[..., :rows]) for law in whole], np.hstack(supported)[:, :rows]

    def complier_effects(self, cells: Cells, outcome: int) -> np.ndarray | None:
        model = (self, *self.further)[outcome]
        if model.compliers is None:
            return None
        parts = [model.compliers(NUMPY, model.representation(NUMPY, block)[0]) for block in _blocks(cells, BLOCK)]
        return np.hstack([np.empty((len(self.arms), 0)), *parts])

    def propensities(self, covariates: pd.DataFrame) -> np.ndarray:
        """Each row's chance of each arm, or of each group of doses, as (rows, arms)."""
        features = (self.representation(NUMPY, block)[0] for block in _blocks(self.encoder.cells(covariates), BLOCK))
        return np.hstack([self.network.student.read(NUMPY, x)[2] for x in features]).T

    def to_bytes(self) -> bytes:
        """Serialise the model as an .npz archive of arrays and JSON, with no pickle."""
        arrays: dict[str, Any] = {}
        text = json.dumps(_packed(self, arrays))
        np.savez(file := io.BytesIO(), text=np.frombuffer(text.encode(), np.uint8), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Fitted":
        with np.load(io.BytesIO(content)) as arrays:
            return _unpacked(json.loads(arrays["text"].tobytes()), arrays)


def _within_reach(xp: InferenceOps, doses: Doses, dose: Array, lift: Array) -> Array:
    """Whether similar training rows had this dose, for each row.

    `lift` is each group of doses' propensity over its overall share, as (groups, rows). A dose between two groups needs
    enough lift in both, and a dose that is rare within its group needs more in proportion.
    """
    needed = xp.double(doses.blend(xp, dose) > 0.0) * THIN_DOSE / xp.maximum(doses.commonness(xp, dose), 1e-9)
    return xp.max(xp.single(needed) - lift, 0) <= 0.0


def _blocks(cells: Cells, size: int) -> Iterator[Cells]:
    rows = count_rows(cells)
    return ({name: column[at : at + size] for name, column in cells.items()} for at in range(0, rows, size))


_KINDS = {
    kind.__name__: kind
    for kind in (
        *(Fitted, Encoder, Number, Category, Support, Arms, Members, Settings, Representation, TargetEncoding),
        *(
            Doses,
            DoseArms,
            Network,
            Student,
            Damping,
            Compliers,
            Link,
            Surface,
            Products,
            Units,
            Trunk,
            Piecewise,
            Dense,
            G,
            Family,
            Paper,
            Perceptron,
            Periods,
        ),
    )
}


def _packed(value: Any, arrays: dict[str, Any]) -> list:
    """Convert a value to a JSON-ready [kind, content] pair, and put its arrays in `arrays`.

    Only the classes in `_KINDS` can be rebuilt from such a pair.
    """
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
