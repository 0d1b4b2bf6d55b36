"""Where the arm is an offer or an instrument: checking that it moves who takes the treatment."""

import numpy as np

from ccn_tasks.data.study.arms import MIN_ROWS
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.errors import InputError, quote

LEAST_MOVE = 1.96  # standard errors by which an arm's take-up must differ from the reference's


def is_amount(sample: Sample) -> bool:
    """Return whether take-up is an amount, such as hours, and not 1 or 0. Complier effects are then per unit."""
    return bool(np.any(~np.isin(sample.taken, (0, 1)) & ~np.isnan(sample.taken)))


def check(sample: Sample) -> None:
    """Raise InputError if too few rows took or declined the treatment, or if the offer does not change take-up."""
    name = quote(sample.roles.received)
    sample.arms.need_reference("An effect on compliers")
    sample.check_rows([len(sample.outcomes) - 1], MIN_ROWS)
    for value, who in enumerate(() if is_amount(sample) else ("did not take it", "took the treatment")):
        if (count := int((sample.taken == value).sum())) < MIN_ROWS:
            raise InputError(
                f"The offer must move take-up, and that needs {MIN_ROWS} rows who {who}, but {name} has {count}."
            )
    if not moved_arms(sample):
        form = ".4g" if is_amount(sample) else ".1%"
        rates = ", ".join(format(np.nanmean(sample.taken[sample.arm == at]), form) for at in range(len(sample.arms)))
        raise InputError(
            f"The offer {quote(sample.roles.treatment)} must move take-up, but {name} differs between its arms by no "
            f"more than chance ({rates}). There is no effect on compliers to find. For the effect of the offer itself, "
            "name that column with --ignore in place of --received (in a study file or in Python: ignore, received)."
        )


def moved_arms(sample: Sample) -> list[int]:
    """Return the arms whose mean take-up differs significantly from the reference's, by a cluster-robust test."""
    rows = sample[~np.isnan(sample.taken)]
    unit = np.unique(rows.key, return_inverse=True)[1]
    if not np.bincount(rows.arm, minlength=len(rows.arms)).all():
        return []
    rates = []
    influences = []
    for at in range(len(rows.arms)):
        weight = rows.weight * (rows.arm == at)
        rates.append(np.average(rows.taken, weights=weight))
        influences.append(np.bincount(unit, weight * (rows.taken - rates[at])) / weight.sum())
    base = rows.arms.need_reference("An effect on compliers")
    errors = np.linalg.norm(np.array(influences) - influences[base], axis=1)
    return np.flatnonzero(np.abs(np.array(rates) - rates[base]) > LEAST_MOVE * errors + 1e-9).tolist()


def certain_take_up(sample: Sample) -> np.ndarray:
    """Return, for each arm, 0 if nobody took the treatment, 1 if everybody did, and otherwise NaN."""
    rates = np.array([np.nanmean(sample.taken[sample.arm == at]) for at in range(len(sample.arms))])
    return np.where(np.isin(rates, (0, 1)), rates, np.nan)
