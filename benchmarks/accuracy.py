"""One method on the repetitions of IHDP or EDU."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import peers
from benchmarks.sets import Trial, trial
from benchmarks.variants import fitted
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.datasets import truth
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.goal import Goal
from ccn_tasks.model.threads import one_thread
from ccn_tasks.outcome.distributions import Distribution

PEERS = [*peers.DISTRIBUTIONAL, "causal forest"]


def measure(name: str, repetitions: int, method: str, data: Path | None) -> dict[str, float]:
    """Each metric's mean over the first repetitions, and its standard error."""
    once = _peer if method in (*PEERS, "policy tree") else _ours
    runs = pd.DataFrame([once(trial(name, seed, data), method) for seed in range(repetitions)], dtype=float)
    return runs.mean().to_dict() | runs.sem().filter(["ll", "gap", "pehe", "crps"]).add_suffix("_se").to_dict()


def _ours(case: Trial, method: str) -> dict[str, float]:
    started = time.process_time()
    model = fitted(method, case.train.covariates, case.train.arm, case.train.y, allow=True)
    return {"cpu": time.process_time() - started} | _score(case, list(model.predict(case.covariates).values()))


def _peer(case: Trial, method: str) -> dict[str, float]:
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
    benchmark = case.name.removesuffix("-official")
    true = truth.true_model_metrics(benchmark, case.truth)
    found = truth.model_metrics(benchmark, outcomes, case.truth)
    ratios = {name: found[name] / value for name, value in true.items() if name.startswith("width")}
    return found | ratios | {"gap": true["ll"] - found["ll"]}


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
