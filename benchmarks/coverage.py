"""Do an evaluation's intervals cover the truth, and do its tests keep their size?

They are meant to hold for a poor model too, so beside the default model there is a linear stand-in that misses the
curve of the outcome. Each runs at two sizes, and its data sets take the scenarios in turn.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from benchmarks.markdown import grid
from benchmarks.stand_in import StandIn
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation import cross_fitting
from ccn_tasks.evaluation.crossfit.pooled import Pooled
from ccn_tasks.evaluation.estimates import subgroups
from ccn_tasks.evaluation.inference.policy import along
from ccn_tasks.evaluation.policies import simple_rules
from ccn_tasks.fitting.fit import fit
from ccn_tasks.intervals import SIGNIFICANT, Interval
from ccn_tasks.settings import Settings

# The number of data sets, for each model and number of rows in an arm.
DATA_SETS = {("default", 300): 140, ("default", 3000): 28, ("stand-in", 300): 700, ("stand-in", 3000): 280}
COVARIATES = 6
ROWS_PER_CLUSTER = 12
CLUSTER_SD = 0.7
FRESH_PER_ROW = 25  # so that the truth's own error is a fifth of an estimate's
STRENGTH = 2.0  # of hidden confounding
TAIL = 0.25


@dataclass(frozen=True)
class Scenario:
    arms: int = 2
    level: float = 0.2  # of the effect
    varies: bool = True
    clustered: bool = False
    weighted: bool = False
    whole_numbers: bool = False
    risk: bool = False
    confounding: float = 1.0


SCENARIOS = {
    "confounded": Scenario(),
    "clustered": Scenario(clustered=True),
    "no effect": Scenario(level=0.0, varies=False),
    "one effect, 3 arms, weights, clusters": Scenario(arms=3, varies=False, clustered=True, weighted=True),
    "whole numbers, weights": Scenario(whole_numbers=True, weighted=True),
    "CVaR": Scenario(risk=True),
    "poor overlap": Scenario(confounding=3.0),
}


class People:
    """Rows with every arm's outcome. Arrays are (rows,) or (arms, rows). The effect never depends on x3."""

    def __init__(self, scenario: Scenario, rows: int, clusters: int, rng: np.random.Generator) -> None:
        x = rng.standard_normal((COVARIATES, rows))
        dose = np.linspace(0, 1, scenario.arms)[:, None]
        self.covariates = pd.DataFrame(x.T).add_prefix("x")
        self.cluster = rng.integers(0, clusters, rows)
        self.weight = 0.5 + 1.5 * special.expit(2 * x[1]) if scenario.weighted else np.ones(rows)
        self.chances = special.softmax(dose * scenario.confounding * (0.8 * x[0] - 0.4 * x[2]), axis=0)
        self.arm = (rng.random(rows) > self.chances.cumsum(0)).sum(0)
        effect = scenario.level + scenario.varies * (0.8 * x[1] + 0.4 * np.tanh(x[0]))
        self.means = x[0] + np.sin(x[2]) + 0.3 * x[0] * x[3] + dose * effect
        noise = 1 + 0.5 * scenario.risk * dose
        shared = CLUSTER_SD * scenario.clustered
        level, lift = rng.normal(0, shared, (2, clusters))[:, self.cluster]
        self.y = self.means + noise * rng.standard_normal(rows) + level + dose * lift
        self.y = self.y.round() if scenario.whole_numbers else self.y
        self.spread = np.sqrt(noise**2 + shared**2 * (1 + dose**2))
        self.utilities = self.means - scenario.risk * self.spread * stats.norm.pdf(stats.norm.ppf(TAIL)) / TAIL

    def mean(self, values: np.ndarray, rows: Any = True) -> float:
        return float(np.average(values, weights=self.weight * rows))

    def quantile(self, y: np.ndarray, level: float) -> float:
        return float(np.quantile(y, level, weights=self.weight, method="inverted_cdf"))


def measure(model: str, rows_per_arm: int, seed: int) -> dict[str, Any]:
    """For each kind of interval, the share that covered. For each test, whether it rejected."""
    name, scenario = list(SCENARIOS.items())[seed % len(SCENARIOS)]
    rng = np.random.default_rng([seed, rows_per_arm])
    size = rows_per_arm * scenario.arms
    seen = People(scenario, size, size // ROWS_PER_CLUSTER, rng)
    rows = seen.covariates.assign(t=seen.arm, y=along(seen.y, seen.arm), w=seen.weight, group=seen.cluster)
    roles = Roles("t", "y", weight="w", cluster="group" if scenario.clustered else None, covariates=[*seen.covariates])
    sample = make_sample(rows, roles, personal=["x1"])
    utility = f"cvar(y, {TAIL})" if scenario.risk else "y"
    goal = Goal.of(sample.arms, utility, rule="where(x1 > 0.5, 1, 0)")

    masks = [held for held in (splits.held_out(sample.key, at, seed) for at in range(splits.FOLDS)) if held.any()]
    train = StandIn if model == "stand-in" else partial(fit, settings=Settings())
    models = [train(sample.training_rows(held)) for held in masks]
    folds = [cross_fitting.evaluate_fold(each, sample, held, goal) for each, held in zip(models, masks, strict=True)]
    found = cross_fitting.assemble(sample, goal, folds, ["x3"]).metrics
    pooled = Pooled.of(sample, goal, folds)

    # Fresh people are dealt to the folds in the same shares, and each fold's model decides for its own.
    count = FRESH_PER_ROW * size
    fresh = People(scenario, count, count, rng)
    fold = rng.choice(pooled.fold, count, p=pooled.average.weight)
    chosen, by_tree = np.empty((2, count), int)
    priority = np.empty(count)
    for at, (fitted, tree) in enumerate(zip(models, simple_rules.learn_trees(pooled)[1], strict=True)):
        own = fresh.covariates[fold == at]
        outcomes = list(fitted.predict(own).values())
        chosen[fold == at] = goal.expectations(outcomes, Columns(own)).argmax(0)
        by_tree[fold == at] = tree.arms(own)
        priority[fold == at] = outcomes[-1].mean() - outcomes[0].mean()

    covered = _values(found, fresh, chosen, by_tree) | _effects(found, fresh) | _distributions(found, fresh, chosen)
    covered["RATE"] = _covers(_last(found["heterogeneity"]["rate"]), _rate(fresh, priority, fold))
    if not scenario.whole_numbers:
        covered["bounds under hidden confounding"] = _bounds_cover(found, fresh)
    picked = subgroups.subgroups(pooled)["subgroup_tests"]
    # Each test is listed as a false alarm where its null is true, and as a finding where it is not.
    kind = "found" if scenario.varies else "false alarm"
    rejected = {
        f"{kind}: advantage": found["verdict"]["beats_treat_all"],
        f"{kind}: ranking beats chance": found["budget"]["beats_chance"],
        f"{kind}: heterogeneity": found["heterogeneity"]["p"] < SIGNIFICANT,
        f"{kind}: picked subgroups differ": any(test["p"] < SIGNIFICANT for test in picked),
        "false alarm: named subgroups differ": found["subgroup_tests"][0]["p"] < SIGNIFICANT,
    }
    rates = {f"covers: {what}": hit for what, hit in covered.items()} | rejected
    return {"model": model, "rows": rows_per_arm, "scenario": name} | {key: float(rate) for key, rate in rates.items()}


def table(results: list[dict[str, Any]]) -> str:
    """From what `measure` returned, in any order: each rate over all scenarios, and each over all intervals."""
    columns = {}
    for (model, rows), found in pd.DataFrame(results).groupby(["model", "rows"]):
        rates = found.drop(columns=["model", "rows", "scenario"])
        column = {"data sets": len(found)}
        column |= {key: _rate_of(rates[key].dropna(), len(found)) for key in sorted(rates)}
        for name in SCENARIOS:
            covered = rates[found["scenario"] == name].filter(like="covers")
            column[f"all intervals: {name}"] = f"{covered.mean(axis=None):.0%}"
        columns[f"{model}, {rows:,} rows an arm"] = column
    return grid(pd.DataFrame(columns).rename_axis("").reset_index().to_dict("records"))


def _rate_of(hits: pd.Series, data_sets: int) -> str:
    """One that only some data sets have says how many."""
    return (f"{hits.mean():.0%}" + (f" of {len(hits)}" if len(hits) < data_sets else "")) if len(hits) else ""


def _covers(interval: Interval, truth: float) -> bool:
    return interval["low"] - 1e-9 <= truth <= interval["high"] + 1e-9


def _last(by_arm: dict[str, Any]) -> Any:
    return [*by_arm.values()][-1]


def _values(found: dict[str, Any], fresh: People, chosen: np.ndarray, by_tree: np.ndarray) -> dict[str, float]:
    shape = "splits" if len(found["tree"]["rules"]) > 1 else "no split"
    by_rule = (fresh.covariates["x1"] > 0.5).to_numpy(int)
    ours, rule, tree = (fresh.mean(along(fresh.utilities, arms)) for arms in (chosen, by_rule, by_tree))
    return {
        "policy value": _covers(found["policy_value"], ours),
        "a rule's value": _covers(found["rules"]["rule"]["value"], rule),
        "advantage over a rule": _covers(found["rules"]["rule"]["advantage"], ours - rule),
        "a tree's value": _covers(found["tree"]["value"], tree),
        f"advantage over a tree with {shape}": _covers(found["tree"]["value_given_up"], ours - tree),
    }


def _effects(found: dict[str, Any], fresh: People) -> dict[str, float]:
    effect = fresh.means[-1] - fresh.means[0]
    root = np.sqrt(fresh.weight)
    terms = fresh.covariates.assign(**{"(intercept)": 1.0})
    slopes = dict(zip(terms, np.linalg.lstsq(terms.to_numpy() * root[:, None], effect * root)[0], strict=True))
    gain = fresh.mean(fresh.utilities[-1] - fresh.utilities[0])
    treated = fresh.arm == len(fresh.means) - 1
    return {
        "average effect": _covers(_last(found["average_effect"]), fresh.mean(effect)),
        "effect on the treated": _covers(_last(found["effect_on_treated"]), fresh.mean(effect, treated)),
        "projection": np.mean([_covers(each, slopes[term]) for term, each in _last(found["projection"]).items()]),
        "subgroup effects": np.mean([_covers(_last(g["utility_effects"]), gain) for g in found["subgroup_effects"]]),
    }


def _distributions(found: dict[str, Any], fresh: People, chosen: np.ndarray) -> dict[str, float]:
    ours, y = found["distributions"]["policy"], along(fresh.y, chosen)

    def cvar(level: float) -> float:
        cut = fresh.quantile(y, level)
        return cut - fresh.mean(np.maximum(cut - y, 0)) / level

    def shift(level: float) -> float:
        return fresh.quantile(fresh.y[-1], level) - fresh.quantile(fresh.y[0], level)

    def lift(cut: float) -> float:
        return fresh.mean(fresh.y[-1] > cut) - fresh.mean(fresh.y[0] > cut)

    hits = {
        "the policy's quantiles": [_covers(each, fresh.quantile(y, float(q))) for q, each in ours["quantiles"].items()],
        "the policy's CVaR": [_covers(each, cvar(float(q))) for q, each in ours["cvar"].items()],
        "quantile effects": [_covers(each, shift(float(q))) for q, each in _last(found["quantile_effects"]).items()],
        "effects on chances": [_covers(each, lift(each["above"])) for each in _last(found["chance_effects"])],
    }
    return {name: np.mean(each) for name, each in hits.items() if each}


def _rate(fresh: People, priority: np.ndarray, fold: np.ndarray) -> float:
    """By its definition: the effect in the top share, less the average effect, averaged over shares."""
    total = 0.0
    for at in np.unique(fold):
        order = np.flatnonzero(fold == at)[np.argsort(-priority[fold == at])]
        weight = fresh.weight[order]
        top = (weight * (fresh.means[-1] - fresh.means[0])[order]).cumsum() / weight.cumsum()
        total += weight @ (top - top[-1])
    return total / fresh.weight.sum()


def _bounds_cover(found: dict[str, Any], fresh: People) -> bool:
    """Whether the interval holds both sharp bounds, which have a formula for normal errors."""
    tilt = (STRENGTH - 1 / STRENGTH) * stats.norm.pdf(stats.norm.ppf(STRENGTH / (1 + STRENGTH)))
    reach = tilt * fresh.mean((fresh.spread * (1 - fresh.chances))[[0, -1]].sum(0))
    effect = fresh.mean(fresh.means[-1] - fresh.means[0])
    (point,) = (p for p in _last(found["sensitivity"]["average_effect"])["curve"] if p["strength"] == STRENGTH)
    return _covers(point, effect - reach) and _covers(point, effect + reach)
