"""From a sample to the features that the learners and the networks read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ccn_tasks.arrays import NUMPY, A, InferenceOps
from ccn_tasks.data.study.encodings.encoding import Encoder, count_rows
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.target_encoding import TargetEncoding, learn_encodings
from ccn_tasks.model.features.training_rows import Encoded, encode_rows
from ccn_tasks.model.features.units import Panel, units_of

BLOCK = 8192


@dataclass(frozen=True)
class Representation:
    """The map from covariates to model features: the encoder's features, followed by the target encodings."""

    encoder: Encoder
    encodings: tuple[TargetEncoding, ...]

    def __call__(self, xp: InferenceOps[A], cells: Mapping[str, A]) -> tuple[A, A]:
        """Return the features as (features, rows), and for each row a number that is positive if it is flagged."""
        encoded, flags = self.encoder.encode(xp, cells)
        return xp.concatenate([encoded, *(encoding(xp, cells) for encoding in self.encodings)]), flags

    def features(self, cells: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the features of these rows as (rows, features), in single precision."""
        starts = range(0, max(count_rows(cells), 1), BLOCK)
        blocks = ({name: column[at : at + BLOCK] for name, column in cells.items()} for at in starts)
        return np.vstack([self(NUMPY, block)[0].T.astype(np.float32, order="C") for block in blocks])


class Represented(NamedTuple):
    """The representation, the training rows with out-of-fold target encodings, and their panel if they have one."""

    representation: Representation
    rows: Rows
    panel: Panel | None


def encode_sample(sample: Sample, folds: int, seed: int, encoder: Encoder | None = None) -> Encoded:
    """Encode and shuffle a sample's rows, and assign them to cross-fitting folds.

    A cluster's rows share a fold, unless the cluster is also a covariate, whose levels could then not be learned.
    """
    keys = None if sample.roles.unit in sample.covariates else sample.units
    columns = sample.covariates, sample.arm, sample.y, sample.weight
    encoded = encode_rows(
        *columns, keys, folds=folds, seed=seed, event=sample.event, entry=sample.entry, encoder=encoder
    )
    return encoded._replace(encoder=encoded.encoder.with_units(sample.notes.get("units_of_measure", {})))


def represent(
    encoded: Encoded,
    target: np.ndarray,
    strata: Sequence[np.ndarray],
    slopes: Sequence[np.ndarray],
    periods: Sequence[np.ndarray],
    seed: int,
) -> Represented:
    """Learn the target encodings, and return them with the extended rows, whose outcome becomes `target`.

    The panel's units are the levels of any covariate that confounds, and then the design's `strata`. Those have their
    own `slopes` on some features, and share the effects of any `periods`. All three are in the sample's order.
    """
    _, encoder, cells, rows = encoded
    encodings, held_out = learn_encodings(rows, target, cells, len(encoder.numbers))
    representation = Representation(encoder, tuple(_with_every_level(each, encoder) for each in encodings))
    levels = [encoding.levels(NUMPY, cells) for encoding in encodings if encoding.confounds]
    units = [unit for each in levels for unit in units_of(each, rows.arm)] + [each[encoded.order] for each in strata]
    slopes = [each[encoded.order] for each in slopes]
    periods = [each[encoded.order] for each in periods]
    panel = Panel.of(units, slopes, periods, rows, representation.features(cells), seed) if units else None
    return Represented(representation, replace(rows, y=target).extended(held_out), panel)


def _with_every_level(encoding: TargetEncoding, encoder: Encoder) -> TargetEncoding:
    """Pad the encoding's table with zeros for levels that a shared encoder knows but this outcome's rows lack."""
    levels = next((len(column.levels) for column in encoder.categories if column.name == encoding.column), 0)
    return replace(encoding, table=np.pad(encoding.table, ((0, 0), (0, max(levels + 1 - encoding.table.shape[1], 0)))))
