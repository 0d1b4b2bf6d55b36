"""The effects on the treated in a roll-out: for each period since the start, and over all of them.

Each comparison gets Sant'Anna and Zhao's (2020) doubly robust difference in differences. The controls are weighted to
match the cohort's covariates by entropy balancing, and their changes are regressed on those covariates. Both steps have
a ridge penalty, so that a cohort may be one unit. The comparisons are averaged as in Callaway and Sant'Anna (2021).
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.changes import changes
from ccn_tasks.designs.identifications.panel import Panel
from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.intervals import SIGNIFICANT, Interval, Tested

CONTROLS = (10, 400_000)  # `controls_each` and `spare_controls` of `changes`
MOST_FEATURES = 30  # those on which the cohorts differ most. The predicted trend stands in for the rest
PRIOR_UNITS = 4  # the controls' noise counts as this many treated units, in the estimate of the treated units' noise
DRAWS = 10_000  # for the simultaneous band


class _Effect(NamedTuple):
    estimate: float
    error: float
    freedom: float  # of Student's t
    influence: np.ndarray  # of each cluster

    def interval(self, level: float = SIGNIFICANT) -> Interval:
        margin = float(special.stdtrit(self.freedom, 1 - level / 2)) * self.error
        return Interval(estimate=self.estimate, low=self.estimate - margin, high=self.estimate + margin, se=self.error)

    @property
    def p(self) -> float:
        return float(2 * special.stdtr(self.freedom, -abs(self.estimate) / max(self.error, 1e-300)))


def roll_out_effects(sample: Sample, panel: Panel, features: np.ndarray) -> dict[str, Any]:
    """Return a roll-out's entries of metrics.json: effects on the treated, the event study and the pre-trend test."""
    table = changes(sample, panel, *CONTROLS)
    with threadpool_limits(1):
        adjusted = _compared(sample, table, features)
        plain = _compared(sample, table[table["after"] >= 0], features[:, :0])
    by_period = {int(after): _averaged(rows) for after, rows in adjusted.groupby("after")}
    level = float(np.quantile(_least_p_values(list(by_period.values())), SIGNIFICANT))
    treated_rows = adjusted.groupby("after")["is_treated"].sum()
    arm = sample.arms.names[1 - sample.arms.need_reference("A roll-out")]
    return {
        "effect_on_treated": {arm: _averaged(adjusted[adjusted["after"] >= 0]).interval()},
        "plain_effect": {arm: _averaged(plain).interval()},
        "event_study": {
            str(after): {**effect.interval(), "band": _ends(effect.interval(level)), "rows": int(treated_rows[after])}
            for after, effect in by_period.items()
        },
        "earlier_trends": _earlier_trends(adjusted, [effect for after, effect in by_period.items() if after < 0]),
    }


def _earlier_trends(compared: pd.DataFrame, leads: list[_Effect]) -> Tested | None:
    """Return the mean pre-treatment effect and a joint p-value that it and all leads are zero, or None if no leads."""
    if not leads:
        return None
    average = _averaged(compared[compared["after"] < 0])
    least = min(effect.p for effect in (average, *leads))
    return {**average.interval(), "p": float(np.mean(_least_p_values([average, *leads]) <= least))}


def features_of(sample: Sample, panel: Panel, table: pd.DataFrame) -> np.ndarray:
    """Return standardised features for balancing, as (rows, features). The last is the predicted untreated trend."""
    if not sample.covariates.shape[1]:
        return np.empty((len(sample), 0))
    x = Encoder.learn(sample.covariates).features(sample.covariates)
    contrast = np.bincount(table["earlier"], table["is_treated"] - table["is_treated"].mean(), len(sample))
    x = x[:, np.argsort(-np.abs(contrast @ x), kind="stable")[:MOST_FEATURES]]

    is_waiting = (panel.row >= 0) & (sample.arm[panel.row] == sample.arms.reference)
    has_step = is_waiting[:, :-1] & is_waiting[:, 1:]
    steps = pd.DataFrame(np.where(has_step, np.diff(sample.y[panel.row]), np.nan))
    step = np.full(len(sample), np.nan)
    step[panel.row[:, :-1][has_step]] = (steps - steps.mean()).to_numpy()[has_step]
    weight = sample.weight * np.where(np.isnan(step), 1e-6, 1)
    trend = Nuisances(sample.covariates, np.zeros_like(sample.arm), weight, sample.key).prognosis(np.nan_to_num(step))
    return np.column_stack([x, (trend - trend.mean()) / (trend.std() or 1)])


def _compared(sample: Sample, table: pd.DataFrame, features: np.ndarray) -> pd.DataFrame:
    """Return the table of changes with three more columns: `cluster`, balancing `weight` and outcome `residual`."""
    earlier = table["earlier"].to_numpy()
    change = sample.y[table["later"]] - sample.y[earlier]
    is_treated = table["is_treated"].to_numpy()
    weight = sample.weight[earlier]
    residual = np.empty(len(table))
    for rows in table.groupby("comparison").indices.values():
        weight[rows], residual[rows] = _comparison(
            change[rows], features[earlier[rows]], weight[rows], is_treated[rows]
        )
    cluster = pd.Categorical(sample.key)[earlier]
    return table.assign(cluster=cluster, weight=weight, residual=residual)


def _comparison(
    change: np.ndarray, x: np.ndarray, weight: np.ndarray, is_treated: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return weights that match the controls to the treated, and residuals from a regression fitted on controls."""
    controls = ~is_treated
    x = x - np.average(x[is_treated], 0, weight[is_treated]) if x.size else x
    share = _balancing(x[controls], weight[controls], int(is_treated.sum()))
    design = np.column_stack([np.ones(len(x)), x])
    weighted = design[controls].T * share
    ridge = share @ share * np.diag(np.arange(design.shape[1]) > 0)
    projection = np.linalg.solve(weighted @ design[controls] + ridge, weighted)
    residual = change - design @ (projection @ change[controls])
    leverage = np.einsum("rf,fr->r", design[controls], projection)
    residual[controls] /= np.sqrt(np.maximum(1 - leverage, 1e-6))  # HC2
    weight = weight.copy()
    weight[controls] = projection[0] * weight[is_treated].sum()
    return weight, residual


def _balancing(x: np.ndarray, weight: np.ndarray, treated: int) -> np.ndarray:
    """Return entropy balancing weights (Hainmueller, 2012), which sum to 1 and bring the mean of `x` near zero.

    A ridge penalty relaxes the balance, and it shrinks as the number of `treated` units grows.
    """
    penalty = x.shape[1] / treated

    def cost(slopes: np.ndarray) -> tuple[float, np.ndarray]:
        logs = np.log(weight) + x @ slopes
        shares = np.exp(logs - logs.max())
        total = shares.sum()
        return logs.max() + np.log(total) + penalty / 2 * slopes @ slopes, shares @ x / total + penalty * slopes

    slopes = np.zeros(x.shape[1])
    if x.size:
        slopes = minimize(cost, slopes, jac=True, method="L-BFGS-B", options={"gtol": 1e-3}).x
    return special.softmax(np.log(weight) + x @ slopes)


def _averaged(rows: pd.DataFrame) -> _Effect:
    """Return the effect averaged over these rows' comparisons, with a cluster-robust standard error.

    A few treated clusters show little of their own noise, and one shows none. So their variance is drawn towards what
    as many controls would have, in the spirit of Conley and Taber (2011).
    """
    rows = rows.assign(weight=rows["weight"] / (rows["weight"] @ rows["is_treated"]))
    treated = rows[rows["is_treated"]]
    controls = rows[~rows["is_treated"]]

    def by_cluster(part: pd.DataFrame, values: Any = 1.0) -> np.ndarray:
        return np.bincount(part["cluster"].cat.codes, part["weight"] * values, len(part["cluster"].cat.categories))

    estimate = float(treated["weight"] @ treated["residual"])
    shares = by_cluster(treated)
    of_treated = by_cluster(treated, treated["residual"] - estimate) / np.sqrt(np.maximum(1 - shares, 1e-6))
    of_controls = -by_cluster(controls, controls["residual"])
    noise = controls.groupby(["cohort", "cluster"])["residual"].mean().pow(2).groupby("cohort").mean()
    squared_shares = treated.groupby(["cohort", "cluster"])["weight"].sum().pow(2).groupby("cohort").sum()
    trust_in_controls = PRIOR_UNITS / (PRIOR_UNITS + 1 / (shares @ shares) - 1)
    influence = of_treated + of_controls
    variance = influence @ influence + trust_in_controls * (noise @ squared_shares - of_treated @ of_treated)
    control_shares = np.abs(by_cluster(controls))
    freedom = max(control_shares.sum() ** 2 / (control_shares @ control_shares) - 1, 1)
    return _Effect(estimate, float(np.sqrt(max(variance, of_controls @ of_controls))), freedom, influence)


def _least_p_values(effects: list[_Effect]) -> np.ndarray:
    """Simulate the smallest of these effects' p-values under the null of no effect, for the sup-t band."""
    influence = np.stack([effect.influence / (np.linalg.norm(effect.influence) or 1) for effect in effects])
    correlation = influence @ influence.T
    np.fill_diagonal(correlation, 1)
    draws = np.random.default_rng(0).multivariate_normal(np.zeros(len(effects)), correlation, DRAWS, method="eigh")
    return 2 * special.ndtr(-np.abs(draws).max(1))


def _ends(interval: Interval) -> dict[str, float]:
    return {"low": interval["low"], "high": interval["high"]}
