"""Late entry, or left truncation: a person is in the table only if they had no event before their follow-up began.

Little can be known of the earliest times, when few people are at risk. So every answer is conditional on survival to
a start time, from which each arm has enough of them, as with `start.time` in R's `survfit`.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.responses.censored import Censored
from ccn_tasks.designs.responses.observed import Seen, Target
from ccn_tasks.designs.responses.truncation import without_truncation, working_times
from ccn_tasks.errors import InputError, quote
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.outcome.predictor import Predictor
from ccn_tasks.settings import Settings


class LateEntry(Censored):
    """A censored time with late entry (left truncation). Results are conditional on survival to a start time."""

    def read(self, table: pd.DataFrame, roles: Roles, spelling: Spelling) -> Seen:
        """Read the times, event flags and entries. A row with no entry, or that ends as it enters late, gets NaN."""
        y, event, *_ = super().read(table, roles, spelling)
        column = table[roles.entry]
        entry = values.numbers(column, spelling, " to be a time of entry")
        if (bad := (entry < 0) | (entry > y)).any():
            values.refuse(column, bad, "hold a time from zero up to the outcome's, on the same scale")
        return Seen(np.where((entry < y) | (entry == 0), y, np.nan), event, entry)

    def check_rows(self, sample: Sample, table: pd.DataFrame, spelling: Spelling) -> list[str]:
        warnings = super().check_rows(sample, table, spelling)
        if blank := int(np.isnan(_entries(sample)).sum()):
            warnings.append(
                f"The entry {quote(sample.roles.entry)} is empty in {blank:,} of the rows, which count as having no "
                "outcome. If they were followed from the start, fill in 0"
            )
        return warnings

    def covered(self, sample: Sample) -> Sample:
        timed = sample.where(sample.has([0]))
        if not _entries(timed).any():
            return replace(sample, entry=None)
        start = start_time(timed)
        kept = _from(sample, start)
        if not start:
            return kept
        words = (
            f"Too few people were followed before {sample.roles.outcomes[0]} {start:.6g}, so every answer is for those "
            f"with no event by then, and any earlier effect is left out. Rows that ended by then: "
            f"{len(sample) - len(kept):,}"
        )
        return kept.noting(not_covered=[words])

    def settled(self, sample: Sample) -> Sample:
        sample = super().settled(sample)
        if sample.entry is None:
            return sample
        start = float(sample.entry.min())
        return sample.noting(
            follow_up=sample.notes["follow_up"] | {"first_entry": start, "late": int((sample.entry > 0).sum())}
        )

    def as_model_saw(self, sample: Sample, model: Predictor) -> Sample:
        start = model.study["follow_up"].get("first_entry", 0.0)
        sample = _from(sample, start)
        if not len(sample):
            raise InputError(
                f"The model was trained with late entry, so it speaks only of people with no event by time {start:g}, "
                "but no row lasted that long. Check that the times have the same unit as in training."
            )
        return super().as_model_saw(sample, model)

    def target(self, rows: Rows, settings: Settings, sample: Sample) -> Target:
        return super().target(rows, settings, sample)._replace(regressed=working_times(rows))

    def at_start(self, propensities: np.ndarray, entered: np.ndarray) -> np.ndarray:
        """Return the propensities at time 0, before truncation, from those of the people who entered (Bayes' rule)."""
        odds = propensities / entered
        return odds * propensities.sum(0) / odds.sum(0)

    def _representative(self, rows: Rows) -> Rows:
        return without_truncation(rows)


def start_time(sample: Sample) -> float:
    """Return the first time at which each arm of n rows has sqrt(n) at risk, as in Lai and Ying (1991).

    Before that, one event among the very few who are at risk would pull the whole curve down.
    """
    entry = _entries(sample)
    times = np.unique(entry)
    is_adequate = np.ones(len(times), bool)
    for own in sample.given:
        entered, ended = (np.searchsorted(np.sort(each[own]), times, "right") for each in (entry, sample.y))
        is_adequate &= entered - ended >= np.sqrt(own.sum())
    if not is_adequate.any():
        raise InputError(
            f"The arms must be followed over the same span of time, but {quote(sample.roles.entry)} and "
            f"{quote(sample.roles.outcomes[0])} show no time at which each arm has enough people at risk."
        )
    return float(times[is_adequate.argmax()])


def _from(sample: Sample, start: float) -> Sample:
    """Return the rows that did not end by `start`, with every earlier entry time raised to `start`."""
    kept = sample.where(~(sample.y <= start)) if start else sample
    return replace(kept, entry=np.maximum(_entries(kept), start))


def _entries(sample: Sample) -> np.ndarray:
    assert sample.entry is not None
    return sample.entry
