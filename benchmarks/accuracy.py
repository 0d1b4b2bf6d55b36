"""One method on one repetition of one data set."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.sets import Trial, trial
from ccn_tasks.data.encoding import Encoder
from ccn_tasks.decision.certainty import gain_margin
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.evaluation import calibration, truth
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.fitting import fit
from ccn_tasks.model.threads import one_thread
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.settings import Settings

OURS = {
    "fccn": {},
    "paper": {"architecture": "paper"},
    "ccn": {"method": "CCN"},
    "wass only": {"beta": 0.0},
    "assign only": {"alpha": 0.0},
    **{f"alpha {alpha}": {"alpha": alpha} for alpha in (0.01, 0.1, 1.0)},
    **{f"beta {beta}": {"beta": beta} for beta in (0.1, 10.0)},
}


def measure(name: str, seed: int, method: str, data: Path | None) -> dict[str, float]:
    case = trial(name, seed, data)
    if method in OURS:
        model = fit(case.train, Settings(device="cpu", **OURS[method]))
        outcomes = list(model.predict(case.covariates).values())
        found = _score(case, outcomes)
        if method == "fccn":
            found |= _of_ensemble(case, model, outcomes) | (_edu_coverage(case, outcomes) if name == "edu" else {})
        return found

    encoder, order = Encoder.learn(case.train.covariates), np.random.default_rng(0).permutation(len(case.train))
    x, new = (encoder.features(rows) for rows in (case.train.covariates, case.covariates))
    x, arm, y = x[order], case.train.arm[order], case.train.y[order]
    with one_thread(), warnings.catch_warnings(action="ignore"):
        if method == "policy tree":
            return _policy_trees(case, lambda utility: peers.policy_tree(x, arm, utility[order])(new))
        predict = (peers.causal_forest if method == "causal forest" else peers.DISTRIBUTIONAL[method])(x, arm, y)
        found = predict(new)
    return truth.effect_metrics(found, case.truth) if method == "causal forest" else _score(case, found)


def _score(case: Trial, outcomes: list[Distribution]) -> dict[str, float]:
    if case.test is None:
        if (benchmark := case.name.removesuffix("-official")) not in truth.EPS:
            return truth.distribution_metrics(outcomes, case.truth, eps=0.25)
        true = truth.true_model_metrics(benchmark, case.truth)
        found = truth.model_metrics(benchmark, outcomes, case.truth)
        ratios = {name: found[name] / value for name, value in true.items() if name.startswith("width")}
        return found | ratios | {"gap": true["ll"] - found["ll"]}
    scores = np.empty(len(case.test))
    for arm, outcome in enumerate(outcomes):
        rows = case.test.arm == arm
        scores[rows] = calibration.crps(outcome[rows], case.test.y[rows])
    return {"crps": float(scores.mean())}


def _of_ensemble(case: Trial, model: Fitted, outcomes: list[Distribution]) -> dict[str, float]:
    """The scores before distilling, and the coverage of the interval for the gain."""
    every = list(model.ensemble.predict(case.covariates).values())
    found = {f"ensemble_{name}": value for name, value in _score(case, every).items() if name in ("crps", "pehe")}
    if case.truth is not None:
        arms = np.ones(len(case.truth), int), np.zeros(len(case.truth), int)
        margin = gain_margin(Goal.of(truth.TWO_ARMS), every, Columns(case.truth), model.ensemble.members, *arms)
        error = outcomes[1].mean() - outcomes[0].mean() - (case.truth["mu1"] - case.truth["mu0"])
        found |= {"gain_coverage": np.mean(np.abs(error) <= margin), "gain_margin": margin.mean()}
    return found | {"distilled": model.teacher is not None}


def _edu_coverage(case: Trial, outcomes: list[Distribution]) -> dict[str, float]:
    """The true chance of falling in our 90% interval, and in one cut to at most 1.1 times the true width."""
    found = {}
    for arm, (outcome, true) in enumerate(zip(outcomes, truth.true_outcomes("edu", case.truth), strict=True)):
        low, middle, high = outcome.quantile([[0.05], [0.5], [0.95]])
        cut = np.minimum(1.1 * (true.ppf(0.95) - true.ppf(0.05)) / (high - low), 1)
        for name, factor in (("covered", 1), ("cut", cut)):
            chance = true.cdf(middle + factor * (high - middle)) - true.cdf(middle + factor * (low - middle))
            found |= {f"{name}_arm{arm}_m{m}": chance[case.truth["m"] == m].mean() for m in (0, 1)}
    return found


def _policy_trees(case: Trial, decide: Callable[[np.ndarray], np.ndarray]) -> dict[str, float]:
    """The policy comparison's two utilities, which use nothing of a row but its outcome."""
    constants = case.truth[["average0", "average1"]].iloc[[0] * len(case.train)]
    found = {}
    for name in ("linear", "average"):
        goal = Goal.of(truth.TWO_ARMS, dict(enumerate(truth.UTILITIES["ihdp"][name])))
        chosen = decide(goal.realised(case.train.arm, case.train.y, Columns(constants)))
        metrics = truth.decision_metrics(chosen - 0.5, truth.true_contrasts("ihdp", case.truth)[name], name)
        found[f"accuracy_{name}"] = metrics[f"accuracy_{name}"]
    return found
