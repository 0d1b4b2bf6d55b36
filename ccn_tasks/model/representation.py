"""What the networks read: the encoded covariates, scores for their levels, and the propensity e."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ccn_tasks.arrays import NUMPY, A, InferenceOps
from ccn_tasks.data.study.encoding import Encoder
from ccn_tasks.regression.levels import Levels, learn_levels
from ccn_tasks.regression.propensity import Propensity, fit_propensity
from ccn_tasks.regression.rows import Rows

BLOCK = 8192
SUREST = 5.0  # log-odds: beyond these a propensity tells the networks nothing more


class Represented(NamedTuple):
    """The rows are the last axis."""

    encoded: Any  # the encoder's features
    x: Any  # those, the levels' scores, and for FCCN the features of e
    codes: Any  # (categories, rows)
    e: Any  # (arms, rows)
    supported: Any


@dataclass(frozen=True)
class Representation:
    levels: tuple[Levels, ...]
    propensity: Propensity
    scaling: np.ndarray | None  # (2, features of e, 1): a centre and a factor. None if g does not read e

    @classmethod
    def learn(
        cls, encoder: Encoder, cells: Mapping[str, np.ndarray], rows: Rows, outcome: np.ndarray, *, reads_e: bool
    ) -> tuple["Representation", Rows]:
        """Also the rows as the networks train on them."""
        levels, scores = learn_levels(rows, outcome, cells, len(encoder.numbers))
        rows = rows.extended(scores)
        found = cls(levels, fit_propensity(rows), None)
        e = found.propensity.predict(rows.x)
        codes = _codes(NUMPY, encoder, cells)
        rows = replace(rows, e=e, codes=None if codes is None else codes.T)
        if not (reads_e and found.propensity.varies):
            return found, rows
        features = _features_of(NUMPY, e.T)
        scaling = np.stack([features.mean(1), 1 / (features.std(1) + 1e-3)])[..., None]
        return replace(found, scaling=scaling), rows.extended((features - scaling[0]) * scaling[1])

    def __call__(self, xp: InferenceOps[A], encoder: Encoder, cells: Mapping[str, A]) -> Represented:
        encoded, flags = encoder.encode(xp, cells)
        x = xp.concatenate([encoded, *(levels(xp, cells) for levels in self.levels)])
        e = self.propensity.e(xp, x)
        if self.scaling is not None:
            x = xp.concatenate([x, (_features_of(xp, e) - self.scaling[0]) * self.scaling[1]])
        return Represented(
            encoded, x, _codes(xp, encoder, cells), e, (flags <= 0.0)[None] & self.propensity.overlaps(xp, e)
        )

    def rows(self, encoder: Encoder, cells: Mapping[str, np.ndarray]) -> Represented:
        """In NumPy and single precision, a block at a time."""
        parts = []
        for start in range(0, max(len(cells[encoder.names[0]]), 1), BLOCK):
            found = self(NUMPY, encoder, {name: column[start : start + BLOCK] for name, column in cells.items()})
            parts.append(found._replace(encoded=None, x=found.x.astype(np.float32)))
        return Represented(
            *(None if each[0] is None else np.concatenate(each, -1) for each in zip(*parts, strict=True))
        )


def _features_of(xp: InferenceOps[A], e: A) -> A:
    """Each arm's chance and its log-odds. Of two arms, one says it all."""
    e = e[1:] if e.shape[0] == 2 else e
    least = float(np.exp(-SUREST))
    return xp.concatenate([e, xp.log((e + least) / (1.0 + least - e))])


def _codes(xp: InferenceOps[A], encoder: Encoder, cells: Mapping[str, A]) -> A | None:
    return xp.stack([cells[column.name] for column in encoder.categories]) if encoder.categories else None
