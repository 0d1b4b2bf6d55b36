"""How far a cohort's covariates have drifted from the training rows, by the population stability index (PSI)."""

from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study.encodings.encoding import Encoder

DRIFTED = 0.25  # the conventional PSI above which a covariate counts as drifted


class BinCounts:
    """Running counts of a cohort's rows in each covariate's bins, which are its training deciles or categories."""

    def __init__(self, encoder: Encoder) -> None:
        self.counts = {column.name: np.zeros(len(column.shares)) for column in encoder.columns}

    def add(self, encoder: Encoder, batch: pd.DataFrame, spelling: Spelling) -> None:
        """Add a batch of rows to the counts of each covariate's bins."""
        encoded = encoder.cells(batch, spelling)
        for column in encoder.columns:
            self.counts[column.name] += np.bincount(column.bins(encoded[column.name]), minlength=len(column.shares))

    def merge(self, other: "BinCounts") -> None:
        """Add another part's counts."""
        for name, counts in other.counts.items():
            self.counts[name] += counts

    def drift(self, bundle: Bundle) -> list[dict[str, Any]]:
        """Return each covariate's PSI against the training rows and whether it has drifted, highest PSI first."""
        trained = sum(bundle.study["rows"].values())
        drift = []
        for column in bundle.encoder.columns:
            index = _stability_index(np.array(column.shares) * trained, self.counts[column.name])
            drift.append({"column": column.name, "psi": round(index, 4), "drifted": index > DRIFTED})
        return sorted(drift, key=lambda row: -row["psi"])


def _stability_index(before: np.ndarray, now: np.ndarray) -> float:
    """Return the population stability index of two histograms, minus its expected value under sampling noise alone."""
    if not now.any():
        return 0.0
    used = before + now > 0.5
    p, q = ((counts[used] + 0.5) / (counts[used] + 0.5).sum() for counts in (before, now))
    by_chance = (used.sum() - 1) * (1 / before.sum() + 1 / now.sum())
    return max(float((q - p) @ np.log(q / p) - by_chance), 0.0)
