"""Take-up that is an amount, and a dose with a censored time or a recorded density."""

import numpy as np
import pandas as pd
import pytest

from ccn_tasks import FCCN, InputError, load

QUICK = {"steps": 10, "members": 2}


def test_the_effect_on_compliers_is_for_each_unit_taken(tmp_path):
    rng = np.random.default_rng(0)
    x, hidden, noise = rng.normal(size=(3, 2500))
    offer = rng.integers(2, size=2500)
    hours = np.maximum(0, 5 + 20 * offer + 8 * hidden)
    table = pd.DataFrame(
        {"x": x, "offer": offer, "hours": hours, "y": x + hidden + 0.05 * (1 + 0.5 * x) * hours + noise}
    )
    evaluation = FCCN(**QUICK).evaluate(table, "offer", "y", received="hours")
    by_offer = table.assign(y=table["y"] - x).groupby("offer").mean().diff().iloc[1]
    found = evaluation.metrics["complier_effect"]["1"]
    assert found["estimate"] == pytest.approx(by_offer["y"] / by_offer["hours"], abs=0.003)
    assert found["low"] < 0.05 < found["high"]
    assert "each unit of it" in str(evaluation)
    FCCN(**QUICK).fit(table, "offer", "y", received="hours").export(tmp_path / "b")
    assert load(tmp_path / "b").complier_effect({"x": [-1, 1]}) == pytest.approx([0.025, 0.075], abs=0.015)


def test_a_recorded_density_corrects_for_what_the_covariates_lack():
    rng = np.random.default_rng(0)
    x, hidden, noise = rng.normal(size=(3, 3000))
    table = pd.DataFrame({"x": x, "dose": 5 + hidden + 2 * noise, "density": 7 * np.exp(-(noise**2) / 2)})
    table["y"] = x + 1.5 * hidden + 0.2 * table["dose"] + rng.normal(0, 0.5, 3000)  # unadjusted, the slope is 0.5
    roles = {"dose": True, "propensity": "density", "doses": [3, 5, 7]}
    metrics = FCCN(**QUICK).evaluate(table, "dose", "y", **roles).metrics
    for key in ("average_effect", "effect_on_treated", "plain_effect"):
        assert metrics[key]["7"]["estimate"] == pytest.approx(0.8, abs=0.3), key
    assert FCCN(**QUICK).fit(table, "dose", "y", **roles).effect(table, 7).mean() == pytest.approx(0.8, abs=0.3)
    with pytest.raises(InputError, match="above 0"):
        FCCN().fit(table.assign(density=0), "dose", "y", **roles)


def test_a_dose_may_have_a_censored_time():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(2, 2000))

    def times(dose):
        return 20 * np.exp(0.4 * x + 0.1 * (dose - 5) + 0.5 * noise)

    dose = 5 + x + rng.normal(0, 2, 2000)
    left = rng.uniform(5, 80, 2000)
    table = pd.DataFrame({"x": x, "dose": dose, "time": np.minimum(times(dose), left), "died": times(dose) <= left})
    roles = {"dose": True, "event": "died", "horizon": 35, "doses": [3, 5, 7]}
    truth = [np.minimum(times(each), 35).mean() for each in (3, 5, 7)]
    evaluation = FCCN(**QUICK).evaluate(table, "dose", "time", **roles)
    assert [each["estimate"] for each in evaluation.metrics["average_outcome"].values()] == pytest.approx(
        truth, abs=1.2
    )
    assert evaluation.metrics["plain_effect"]["7"]["estimate"] > truth[2] - truth[0] + 1.5
    assert evaluation.plot("dose_response").lines
    fitted = FCCN(members=2).fit(table, "dose", "time", **roles).predict(table)
    assert [each.mean().mean() for each in fitted.values()] == pytest.approx(truth, abs=1.0)
