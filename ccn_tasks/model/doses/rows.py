"""Training rows whose treatment is a dose."""

from dataclasses import dataclass, field, fields, replace

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.doses import Doses
from ccn_tasks.model.features.rows import Rows


@dataclass(frozen=True)
class DoseRows(Rows):
    """Training rows with a dose. The `arms` are knots of the dose curve, and a row's `arm` is its nearest knot."""

    doses: Doses = field(kw_only=True)
    dose: np.ndarray = field(kw_only=True)
    basis: np.ndarray = field(kw_only=True)  # (rows, knots)

    @classmethod
    def of(cls, rows: Rows, doses: Doses, dose: np.ndarray) -> "DoseRows":
        by_knot = replace(rows, arm=doses.nearest(dose, doses.knots), arms=len(doses.knots))
        return cls(**vars(by_knot), doses=doses, dose=dose, basis=doses.basis(NUMPY, dose).T)

    def with_target(self, target: np.ndarray, weight: np.ndarray | None = None) -> Rows:
        return Rows(**{each.name: getattr(self, each.name) for each in fields(Rows)}).with_target(target, weight)

    def factual(self, by_arm: np.ndarray) -> np.ndarray:
        """Interpolate values of shape (..., knots, rows) to each row's observed dose."""
        return (by_arm * self.basis.T).sum(-2)

    @property
    def shares(self) -> np.ndarray:
        return self.weight @ self.basis / self.weight.sum()


def dose_features(doses: Doses, dose: np.ndarray) -> np.ndarray:
    """Return (rows, 1 or 2) features: the dose's standardised place among the knots, and any flag for a zero dose."""
    knots = np.array(doses.knots)
    spread = knots if doses.listed else np.arange(len(knots))
    place = np.interp(dose, knots, 3.5 * ((spread - spread[0]) / np.ptp(spread) - 0.5))
    return np.column_stack([place, *([2.0 * (dose == 0) - 1] if doses.has_mass else [])]).astype(np.float32)
