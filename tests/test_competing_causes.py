"""A time that may end by one of several causes."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ccn_tasks import FCCN, InputError, load
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.designs.responses.censoring import kaplan_meier

ROLES = {"event": "end", "cause": "relapse", "horizon": 12}
CAUSES = ("relapse", "death")


def hazards(x, arm):
    """The drug leaves the hazard of a relapse alone, and triples that of death. So fewer live to relapse."""
    return np.stack([0.06 * np.exp(0.5 * x), 0.05 * 3.0**arm + 0 * x])


def incidence(x, arm, time=12):
    each = hazards(x, arm)
    return each / each.sum(0) * (1 - np.exp(-time * each.sum(0)))


def patients(rows=3000, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows)
    arm = 1 * (rng.random(rows) < expit(x))
    times = np.vstack([rng.exponential(20 * np.exp(-0.6 * x)), rng.exponential(1 / hazards(x, arm))])
    return pd.DataFrame(
        {"x": x, "arm": arm, "time": times.min(0), "end": np.array(["Censored", *CAUSES])[times.argmin(0)]}
    )


def test_the_imputed_follow_up_gives_aalen_and_johansens_curve():
    table = patients().assign(x=lambda t: np.resize([0.0, 1.0], len(t)), arm=lambda t: 1 * (t.index % 4 < 2))
    sample = make_sample(table, Roles("arm", "time", **ROLES))
    ordered = table.sort_values("time")
    at_risk = np.arange(len(table), 0, -1)
    before = np.append(1, np.cumprod(1 - (ordered["end"] != "Censored") / at_risk)[:-1])
    by_hand = (before * (ordered["end"] == "relapse") / at_risk)[ordered["time"] <= 10].sum()
    assert kaplan_meier(sample, np.array([10.0])) == pytest.approx([by_hand], abs=0.003)


def test_the_cdf_is_the_cumulative_incidence_and_a_choice_needs_a_utility(tmp_path):
    FCCN(members=2).fit(patients(), "arm", "time", **ROLES).export(tmp_path / "b")
    bundle = load(tmp_path / "b")
    new = patients(1000, seed=1)
    for arm, outcome in bundle.predict(new).items():
        for time in (4, 12):
            assert outcome.cdf(time).mean() == pytest.approx(incidence(new["x"], arm, time)[0].mean(), abs=0.03)
    with pytest.raises(InputError, match="needs your own utility"):
        bundle.decide(new)
    with pytest.raises(InputError, match="needs your own utility"):
        bundle.compile(tmp_path / "d.onnx")
    assert bundle.decide(new, "y > 12")["decision"].mean() > 0.9
    with pytest.raises(InputError, match="only the cause that it was trained on"):
        bundle.evaluate(new, "y", cause="death")
    with pytest.raises(InputError, match="rows that the bundle was trained on"):
        bundle.evaluate(patients()[::-1], "y")
    action = str(bundle.evaluate(patients(seed=1), "y")).splitlines()[0]
    assert 'raises the incidence of "death"' in action
    assert bundle.score(new) > bundle.score(new.assign(x=-new["x"]))


def test_an_evaluation_gives_the_effect_on_every_cause_and_recommends_nothing_unasked():
    table = patients()
    evaluation = FCCN(steps=10, members=2).evaluate(table, "arm", "time", **ROLES)
    truths = (incidence(table["x"], 1) - incidence(table["x"], 0)).mean(1)
    for cause, truth in zip(CAUSES, truths, strict=True):
        found = evaluation.metrics["causes"][cause]["incidence"][-1]
        assert found["effects"]["1"]["estimate"] == pytest.approx(truth, abs=0.045)
        assert f'"{cause}" by' in str(evaluation)
    plain = [
        each["aalen_johansen"] for each in evaluation.metrics["causes"]["relapse"]["incidence"][-1]["arms"].values()
    ]
    assert plain[1] - plain[0] > truths[0] + 0.04  # which is confounded
    assert evaluation.metrics["recommendation"]["withheld"] == "utility"
    assert "Give everyone" not in evaluation.html().partition("<main>")[0]


def test_a_score_takes_categories_and_dates():
    table = patients(400).assign(
        sex=np.resize(["f", "m", "m"], 400), seen=np.resize(pd.date_range("2024-01-01", periods=7), 400)
    )
    model = FCCN(steps=5, members=2).fit(table, "arm", "time", **ROLES)
    assert model.score(table, event="end") == pytest.approx(model.score(table[::-1], event="end"), rel=0.02)


def test_the_label_of_a_censored_time_is_asked_for_unless_it_is_plain():
    table = patients(400)
    coded = table.assign(end=table["end"].map({"relapse": 1, "Censored": 2, "death": 3}))
    with pytest.raises(InputError, match="--censored"):
        make_sample(coded, Roles("arm", "time", event="end", cause=1))
    with pytest.raises(InputError, match='"relapses" needs 8 events'):
        make_sample(table, Roles("arm", "time", event="end", cause="relapses"))
    with pytest.raises(InputError, match="--cause"):
        make_sample(table, Roles("arm", "time", event="end"))
    by_code = make_sample(coded, Roles("arm", "time", event="end", cause="1", censored="2"))
    by_label = make_sample(table[::-1], Roles("arm", "time", event="end", cause="Relapse"))
    np.testing.assert_array_equal(by_code.y, by_label.y[::-1])
