"""Competing risks: a person's follow-up may end by one of several causes, and one of them is of interest.

As in Fine and Gray (1999), the time to that cause is infinite for a person who had another, so its CDF is the
cumulative incidence. Such a person must stay at risk for only as long as they would have been followed. That time is
imputed from the model of censoring (Ruan and Gray, 2008), which leaves an ordinary censored time.
"""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Labels, key
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.responses import follow_up
from ccn_tasks.designs.responses.censored import Censored, horizon
from ccn_tasks.designs.responses.censoring import Censoring
from ccn_tasks.designs.responses.observed import Seen
from ccn_tasks.errors import InputError, listing, private, quote
from ccn_tasks.outcome.predictor import Predictor

MOST_CAUSES = 12
GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples cover the unit interval more evenly than random draws do
_PLAINLY_CENSORED = re.compile(r"0|false|none|no event|alive|(right[ -])?cens(or(ed|ing)?)?")


class CompetingRisks(Censored):
    """A time to one cause of interest among competing causes.

    The sample's `cause` and `ended` are the cause and time in the table. Its `y` and `event` are for the cause of
    interest.
    """

    estimands = ("survival", "causes")

    def read(self, table: pd.DataFrame, roles: Roles, spelling: Spelling) -> Seen:
        cause = read_causes(table[roles.event], roles)
        is_event = pd.Series(cause != "", table.index).where(~values.is_missing(table[roles.event]))
        y, event = follow_up.read_times(table[roles.outcomes[0]], is_event.astype(float), spelling)
        return Seen(y, event, cause=cause, ended=y)

    def settled(self, sample: Sample) -> Sample:
        sample = super().settled(any_cause(sample))
        roles = sample.roles
        name = roles.outcomes[0]
        is_of_interest = sample.cause == str(roles.cause)
        if (count := int((is_of_interest & (sample.y <= horizon(sample))).sum())) < follow_up.LEAST_EVENTS:
            raise InputError(
                f"The cause {quote(roles.cause)} needs {follow_up.LEAST_EVENTS} events within the follow-up, but "
                f"{quote(roles.event)} has {count}. Its causes are {private(listing(causes(sample)))}."
            )
        meaning = (
            f"The outcome is the time to the cause {quote(roles.cause)}, which never comes after another cause. Its "
            f"CDF is the cumulative incidence, survival is 1 less that, and a mean is the {name} free of this cause. "
            "An arm can raise that mean by bringing on another cause sooner."
        )
        return _of_interest(sample).explained(meaning)

    def check_columns(self, sample: Sample, suspects: pd.DataFrame, others: pd.DataFrame) -> list[str]:
        super().check_columns(any_cause(sample), suspects, others)
        super().check_columns(sample, suspects, others)
        return []  # the causes have names, so their coding cannot be reversed

    def within_reach(self, sample: Sample, *models: Predictor) -> Sample:
        return _of_interest(super().within_reach(any_cause(sample), *models))


def any_cause(sample: Sample) -> Sample:
    """Return the sample with its outcome set to the time to the first event of any cause."""
    assert sample.ended is not None and sample.cause is not None
    return replace(sample, y=sample.ended, event=sample.cause != "")


def causes(sample: Sample) -> list[str]:
    """Return the names of the causes that were seen, with the cause of interest first."""
    assert sample.cause is not None
    return sorted(set(sample.cause.tolist()) - {""}, key=lambda name: (name != str(sample.roles.cause), name))


def read_causes(column: pd.Series, roles: Roles) -> np.ndarray:
    """Return each row's cause as text, or "" for a censored time. The cause of interest is spelt as in the roles."""
    codes, labels = values.labels(column)
    if len(labels) > MOST_CAUSES + 1:
        raise InputError(
            f"The event {quote(column.name)} may have {MOST_CAUSES} causes and a label for censoring, but it has "
            f"{len(labels):,} values. Merge the rarer causes into one."
        )
    known = Labels(labels)
    of_interest = known.get(roles.cause)
    censored = [at for at, name in enumerate(labels) if _PLAINLY_CENSORED.fullmatch(key(name))]
    if roles.censored is not None:
        censored = [at for at in [known.get(roles.censored)] if at is not None]
    is_uncensored = roles.censored is not None and _PLAINLY_CENSORED.fullmatch(key(roles.censored))
    if (len(censored) != 1 and not is_uncensored) or of_interest in censored:
        raise InputError(
            f"Which value of {quote(column.name)} means that the time is censored? Name it with --censored (in a study "
            f'file or in Python: censored), or give "none" if no time is. It cannot be the cause {quote(roles.cause)}. '
            f"The values are {private(listing(labels))}."
        )
    names = [
        "" if at in censored else str(roles.cause) if at == of_interest else name for at, name in enumerate(labels)
    ]
    return np.array([*names, ""])[codes]


def _of_interest(sample: Sample) -> Sample:
    """Convert times to any cause into times to the cause of interest, imputing a censoring time for other causes."""
    assert sample.cause is not None
    is_timed = sample.has([0])
    timed = sample[is_timed]
    last = float(timed.y.max())
    censoring = Censoring.of(replace(timed, horizon=last))
    order = np.lexsort([splits.content_hashes(timed.covariates, timed.arm), timed.y, timed.arm])
    order = order[np.isin(sample.cause[is_timed][order], ["", str(sample.roles.cause)], invert=True)]
    uniform = (0.5 + GOLDEN_RATIO * np.arange(len(order))) % 1
    y = timed.y.copy()
    y[order] = np.maximum(censoring[order].drawn_times(uniform), y[order])
    times = sample.y.copy()
    times[is_timed] = y
    return replace(sample, y=times, event=sample.cause == str(sample.roles.cause))
