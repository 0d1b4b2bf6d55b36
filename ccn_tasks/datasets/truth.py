"""The paper's metrics, for data whose counterfactuals are known."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ccn_tasks.data.study.arms import Arms
from ccn_tasks.datasets.benchmarks import UTILITIES
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.scores import FLOOR, crps, log_score

EPS = {"ihdp": 0.5, "edu": 0.2}  # the log-likelihood is of the interval within this of the outcome
TWO_ARMS = Arms((0, 1), 0)


def true_outcomes(benchmark: str, truth: pd.DataFrame) -> list[Any]:
    """Return each arm's true outcome distribution for the rows of `truth`, as frozen SciPy distributions."""
    mu0 = truth["mu0"].to_numpy()
    mu1 = truth["mu1"].to_numpy()
    if benchmark == "ihdp":
        return [stats.norm(mu0), stats.norm(mu1)]
    spread = 0.5 * (2 - truth["m"].to_numpy())
    return [stats.norm(mu0, spread), stats.expon(mu1 - spread, spread)]


def true_contrasts(benchmark: str, truth: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return each row's true gain in expected utility from treatment, E[U1] - E[U0], for each benchmark utility."""
    control, treated = true_outcomes(benchmark, truth)
    if benchmark == "edu":
        return {"personal": _probability_gap(treated, truth["v"] + 1 - truth["m"], control, truth["v"])}
    return {
        "linear": (truth["mu1"] - 4 - truth["mu0"]).to_numpy(),
        "threshold": _probability_gap(treated, truth["mu0"] + 4, control, truth["mu0"]),
        "average": _probability_gap(treated, truth["average1"], control, truth["average0"]),
    }


def _probability_gap(first: Any, above: pd.Series, second: Any, other: pd.Series) -> np.ndarray:
    """Return Pr(first > above) - Pr(second > other), using the lower tails where the upper ones round to a tie."""
    upper = first.sf(above) - second.sf(other)
    return np.where(upper == 0, second.cdf(other) - first.cdf(above), upper)


def potential_outcomes(truth: pd.DataFrame) -> list[np.ndarray]:
    """Return two arrays: each row's outcome under control, and its outcome under treatment."""
    return [np.where(truth["treatment"] == arm, truth["outcome"], truth["counterfactual"]) for arm in (0, 1)]


def effect_metrics(effect: np.ndarray, truth: pd.DataFrame) -> dict[str, float]:
    """Return the root mean square error of the estimated CATE (`pehe`), and the absolute error of the ATE."""
    error = effect - (truth["mu1"] - truth["mu0"]).to_numpy()
    return {"pehe": float(np.sqrt(np.mean(error**2))), "ate_error": float(abs(error.mean()))}


def distribution_metrics(outcomes: Sequence[Distribution], truth: pd.DataFrame, eps: float) -> dict[str, float]:
    """Return PEHE and ATE error, and the log-likelihood, CRPS and 90% coverage over both potential outcomes."""
    pairs = list(zip(outcomes, potential_outcomes(truth), strict=True))
    return effect_metrics(outcomes[1].mean() - outcomes[0].mean(), truth) | {
        "ll": float(np.mean([log_score(outcome, y, eps) for outcome, y in pairs])),
        "crps": float(np.mean([crps(outcome, y) for outcome, y in pairs])),
        "coverage_90": float(np.mean([np.abs(outcome.cdf(y) - 0.5) <= 0.45 for outcome, y in pairs])),
    }


def decision_metrics(estimated: np.ndarray, true: np.ndarray, name: str) -> dict[str, float]:
    """Return the AUC and accuracy with which an estimated utility difference predicts the sign of the true one.

    Rows where both arms are truly as good have no wrong choice, and are left out.
    """
    estimated = estimated[true != 0]
    better = true[true != 0] > 0
    pairs = better.sum() * (~better).sum()
    wins = stats.rankdata(estimated)[better].sum() - better.sum() * (better.sum() + 1) / 2
    accuracy = float(np.mean((estimated > 0) == better))
    return {f"auc_{name}": float(wins / pairs) if pairs else np.nan, f"accuracy_{name}": accuracy}


def model_metrics(benchmark: str, outcomes: list[Distribution], truth: pd.DataFrame) -> dict[str, float]:
    """Return all of a benchmark's metrics by name, given a model's predicted distribution under each arm."""
    metrics = distribution_metrics(outcomes, truth, EPS[benchmark])
    for name, true in true_contrasts(benchmark, truth).items():
        goal = Goal.of(TWO_ARMS, dict(enumerate(UTILITIES[benchmark][name])))
        control, treated = goal.expectations(outcomes, Columns(truth))
        metrics |= decision_metrics(treated - control, true, name)
    if benchmark == "edu":
        metrics |= _widths([outcome.quantile(0.95) - outcome.quantile(0.05) for outcome in outcomes], truth)
    return metrics


def true_model_metrics(benchmark: str, truth: pd.DataFrame) -> dict[str, float]:
    """Return the metrics of `model_metrics` for the true distributions, which no model can beat on average."""
    outcomes = true_outcomes(benchmark, truth)
    eps = EPS[benchmark]
    pairs = list(zip(outcomes, potential_outcomes(truth), strict=True))
    levels = (np.arange(500)[:, None] + 0.5) / 500
    gaps = [outcome.ppf(levels) - y for outcome, y in pairs]
    metrics = effect_metrics(outcomes[1].mean() - outcomes[0].mean(), truth) | {
        "ll": float(np.mean([np.log(np.maximum(o.cdf(y + eps) - o.cdf(y - eps), FLOOR)) for o, y in pairs])),
        "crps": float(np.mean([2 * gap * ((gap > 0) - levels) for gap in gaps])),
        "coverage_90": float(np.mean([np.abs(outcome.cdf(y) - 0.5) <= 0.45 for outcome, y in pairs])),
    }
    for name, true in true_contrasts(benchmark, truth).items():
        metrics |= decision_metrics(true, true, name)
    if benchmark == "edu":
        metrics |= _widths([outcome.ppf(0.95) - outcome.ppf(0.05) for outcome in outcomes], truth)
    return metrics


def summarise(repetitions: Sequence[dict[str, float]]) -> dict[str, dict[str, float]]:
    """Return the mean of each metric over repetitions, and its standard error."""
    table = pd.DataFrame(repetitions, dtype=float)
    return {str(name): {"mean": column.mean(), "se": column.sem()} for name, column in table.items()}


def _widths(widths: list[np.ndarray], truth: pd.DataFrame) -> dict[str, float]:
    groups = {m: truth["m"].to_numpy() == m for m in (0, 1)}
    return {f"width_arm{arm}_m{m}": float(widths[arm][rows].mean()) for arm in (0, 1) for m, rows in groups.items()}
