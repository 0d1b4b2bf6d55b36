"""The evaluations of plain designs, pinned, so that moving code cannot change them unnoticed.

They use the benchmarks' linear models. After a change that is meant to move them, delete reference.json and run this
file twice: the first run writes it again, and fails.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from studies import accounts, discounts, linear, offers, shop

from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation import cross_fitting
from ccn_tasks.settings import Settings

REFERENCE = Path(__file__).with_name("reference.json")
PINNED = (
    *("policy_value", "advantage", "average_effect", "effect_on_treated", "quantile_effects", "heterogeneity"),
    *("complier_effect", "complier_quantile_effects", "dose_response"),
)


def three_arms():
    x, arm, y = linear(900, arms=3)
    return pd.DataFrame(x).add_prefix("x").assign(arm=arm, y=y)


def by_school():
    table = shop()
    return table.assign(school=table.index // 10, arm=np.where(table.index // 10 % 2, "control", "E-Mail"))


STUDIES = {
    "three arms": (three_arms, Roles("arm", "y"), "StandIn", "cvar(y, 0.25)"),
    "recorded": (lambda: shop().assign(p=0.5), Roles("arm", "spend", id="id", propensity=["p"]), "StandIn", None),
    "whole schools": (by_school, Roles("arm", "spend", id="id", cluster="school"), "StandIn", None),
    "dose": (discounts, Roles("discount", "sales", id="id", ignore=["left"], dose=True), "DoseStandIn", None),
    "outcomes": (accounts, Roles("arm", ["revenue", "refunds"], id="id", ignore=["churned"]), "JointStandIn", None),
    "offer": (
        lambda: offers().assign(took=lambda t: t["took"].mask(t.index % 9 == 0, "yes")),
        Roles("arm", "saved", received="took"),
        "JointStandIn",
        None,
    ),
}


def numbers(value, path=""):
    """Every estimate and standard error, by its path."""
    if isinstance(value, dict | list):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: each for key, part in parts for name, each in numbers(part, f"{path}/{key}").items()}
    return {path: float(f"{value:.6g}")} if path.endswith(("/estimate", "/se")) else {}


@pytest.mark.parametrize("name", STUDIES)
def test_a_plain_design_gives_the_same_evaluation(name, stand_ins, monkeypatch):
    table, roles, model, utility = STUDIES[name]
    monkeypatch.setattr(cross_fitting, "fit", lambda sample, settings, **options: getattr(stand_ins, model)(sample))
    sample = make_sample(table(), roles)
    metrics = cross_fitting.evaluate(sample, Goal.of(sample.arms, utility), Settings()).metrics
    found = numbers({key: metrics[key] for key in PINNED})
    stored = json.loads(REFERENCE.read_text()) if REFERENCE.exists() else {}
    if name not in stored:
        REFERENCE.write_text(json.dumps(stored | {name: found}, indent=1) + "\n")
    assert found == pytest.approx(stored[name], rel=1e-3, abs=1e-5)
