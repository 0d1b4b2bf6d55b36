"""Do the intervals for policy value cover, and is an advantage claimed when there is none?"""

import numpy as np
import pandas as pd
from scipy.special import expit

from ccn_tasks.data import splits
from ccn_tasks.data.sample import Roles, make_sample
from ccn_tasks.decision.goal import Goal
from ccn_tasks.evaluation import cross_fitting
from ccn_tasks.model.fitting import fit
from ccn_tasks.settings import Settings

SCENARIOS = ("confounded", "clustered", "no effect")
ROWS, CLUSTERS, FRESH_ROWS = 600, 50, 4000
# Short training makes hundreds of data sets affordable. The intervals are meant to hold for a poor model too.
SETTINGS = Settings(steps=40, members=2, device="cpu")


def _effect(x: np.ndarray, scenario: str) -> np.ndarray:
    return (0.2 + 0.8 * x[:, 1] + 0.4 * np.tanh(x[:, 0])) * (scenario != "no effect")


def measure(scenario: str, seed: int) -> dict[str, float]:
    rng = np.random.default_rng([seed, SCENARIOS.index(scenario)])
    x, cluster = rng.standard_normal((ROWS, 4)), rng.integers(0, CLUSTERS, ROWS)
    treated = rng.random(ROWS) < expit(0.8 * x[:, 0] - 0.4 * x[:, 2])
    # The baseline averages zero, so a policy's true value is the mean effect among those that it treats.
    y = x[:, 0] + np.sin(x[:, 2]) + 0.3 * x[:, 0] * x[:, 3] + treated * _effect(x, scenario) + rng.standard_normal(ROWS)
    if scenario == "clustered":
        level, lift = rng.normal(0, 0.7, (2, CLUSTERS))
        y += level[cluster] + treated * lift[cluster]
    table = pd.DataFrame(x).add_prefix("x").assign(t=treated, y=y, group=cluster)
    sample = make_sample(
        table, Roles("t", "y", **({"cluster": "group"} if scenario == "clustered" else {"ignore": ["group"]}))
    )

    goal, fresh, folds, true = Goal.of(sample.arms), rng.standard_normal((FRESH_ROWS, 4)), [], 0.0
    for held in (splits.held_out(sample.key, at, seed) for at in range(splits.FOLDS)):
        if held.any():
            model = fit(sample[~held], SETTINGS)
            folds.append(cross_fitting.judge_fold(model, sample, held, goal))
            true += held.mean() * np.mean((model.effect(fresh) > 0) * _effect(fresh, scenario))
    found = cross_fitting.assemble(sample, goal, folds).metrics
    value, effect = found["policy_value"], found["average_effect"]["True"]
    return {
        "policy value covered": value["low"] <= true <= value["high"],
        "average effect covered": effect["low"] <= 0.2 * (scenario != "no effect") <= effect["high"],
        "advantage claimed": found["verdict"]["beats_treat_all"],
        "ranking beats chance": found["budget"]["beats_chance"],
    }
