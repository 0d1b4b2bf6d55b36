"""Whether predicted distributions hold on unseen rows, by the probability integral transform (PIT)."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict, cast

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.intervals import Averager, Interval

SLACK = 0.02
LEVELS = np.array([0.05, 0.1, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9, 0.95])  # of the PIT


def between(below: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return each row's score of whether its PIT lies between two `LEVELS`. `below` is from `ranks_below`."""
    start, stop = below[np.searchsorted(LEVELS, [low, high])].astype(np.float64)
    return stop - start if low else stop


class Coverage(TypedDict):
    """The coverage of predicted intervals on some rows, whether it passes, and the mean of each requested score."""

    rows: int
    coverage_50: Interval
    coverage_90: Interval
    below_median: Interval
    surplus_events: NotRequired[Interval]
    calibrated: bool
    failed: list[str]
    pit_histogram: np.ndarray
    crps: NotRequired[Interval]
    baseline_crps: NotRequired[Interval]
    crps_gain: NotRequired[Interval]
    log_score: NotRequired[Interval]
    baseline_log_score: NotRequired[Interval]


class Calibration(Coverage):
    arms: dict[str, Coverage]


def coverage(below: np.ndarray, average: Averager, scores: Mapping[str, np.ndarray]) -> Coverage:
    """Return the coverage of the 50% and 90% intervals and the median, whether each passes, and the mean `scores`.

    A share passes if it is within three standard errors of its level, plus `SLACK`. `failed` names those that do not.
    """
    events = {"coverage_50": (0.25, 0.75), "coverage_90": (0.05, 0.95), "below_median": (0.0, 0.5)}
    shares = {}
    failed = []
    for name, (low, high) in events.items():
        level = high - low
        shares[name] = average.interval(between(below, low, high))
        error = np.fmax(shares[name]["se"], np.sqrt(level * (1 - level) * (average.weight**2).sum()))
        if not abs(shares[name]["estimate"] - level) <= 3 * error + SLACK:
            failed.append(name)
    if len(below) > len(LEVELS):  # for a rare event, coverage alone would hardly show twice as many as predicted
        shares["surplus_events"] = surplus = average.interval(below[-1].astype(np.float64))
        if abs(surplus["estimate"]) > 3 * surplus["se"] + SLACK:
            failed.append("surplus_events")
    tenths = [average.mean(between(below, 0, tenth / 10)) for tenth in range(1, 10)]
    verdict = {"calibrated": not failed, "failed": failed, "pit_histogram": np.diff([0, *tenths, 1])}
    means = {name: average.interval(values) for name, values in scores.items()}
    return cast(Coverage, {"rows": below.shape[1], **shares, **verdict, **means})


def by_arm(sample: Sample, below: np.ndarray, scores: Mapping[str, np.ndarray]) -> Calibration:
    """Return the coverage and mean `scores`, overall and in each arm. `below` is from `Observation.ranks_below`."""
    average = Averager.of(sample.weight, sample.key)

    def among(rows: np.ndarray) -> Coverage:
        return coverage(below[:, rows], average[rows], {name: values[rows] for name, values in scores.items()})

    arms = {name: among(sample.arm == at) for at, name in enumerate(sample.arms.names) if (sample.arm == at).any()}
    overall = among(np.ones(len(sample), bool))
    return {**overall, "calibrated": all(each["calibrated"] for each in (overall, *arms.values())), "arms": arms}
