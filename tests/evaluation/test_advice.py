"""The recommendation and its wording agree, and an analyst can take the results further."""

import inspect

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy.special import expit
from sklearn.model_selection import cross_val_score

from ccn_tasks import FCCN, InputError, load
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.policy import Policy
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation import assembling, cross_fitting
from ccn_tasks.settings import Settings

QUICK = {"steps": 10, "members": 2}


def trial(rows=800, seed=0, effect=0.5, varies=0.0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=rows), "z": rng.normal(size=rows), "arm": rng.integers(2, size=rows)})
    return table.assign(y=5 + table["x"] + table["arm"] * (effect + varies * table["z"]) + rng.normal(size=rows))


@pytest.fixture(scope="module")
def model():
    return FCCN(**QUICK).fit(trial(varies=1.0), "arm", "y")


@pytest.fixture(scope="module")
def evaluation():
    return FCCN(**QUICK).evaluate(trial(), "arm", "y")


@pytest.mark.parametrize("seed", range(30))
def test_the_headline_the_points_and_the_checks_never_contradict_each_other(model, seed):
    rng = np.random.default_rng(seed)
    sample = make_sample(trial(300, seed, rng.choice([-0.3, 0, 0.3]), rng.choice([0, 0.3, 0.6])), Roles("arm", "y"))
    goal = Policy(budget=rng.choice([None, 60, 150])).for_training(sample).goal
    found = assembling.evaluate_new_rows(model.model_, sample, goal)
    best = found.metrics["recommendation"]
    text = found.details()
    targets = found.metrics["verdict"]["action"].startswith("Choose person by person")
    assert targets == (best["clear"] and best["kind"] == "policy")
    assert best["targeting_helps"] == (
        "person by person beats" in text and "no clear evidence that choosing" not in text
    )
    assert best["targeting_helps"] or not targets
    assert not (best["targeting_helps"] and "no clear evidence that the effect differs" in text)
    assert best["clear"] == (best["withheld"] is None)
    if "Nothing is shown" in text:
        assert all(
            each["gain"]["low"] <= 0
            for each in best["options"]
            if not each["spent"] or each["spent"] <= (goal.budget or 0) + 1e-6
        )


def test_a_stored_cost_with_no_budget_withholds_the_recommendation():
    sample = make_sample(trial(), Roles("arm", "y"))
    found = cross_fitting.evaluate(sample, Policy(cost="5").for_training(sample).goal, Settings(**QUICK))
    assert found.metrics["recommendation"]["withheld"] == "cost"
    assert "before its cost of 4,000" in str(found)
    assert "the gain is before costs" in found.html()


def test_a_dose_that_many_could_not_have_had_is_not_called_clear():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=1500)})
    table["price"] = np.where(table["x"] > 0.5, rng.choice([1, 2], 1500), rng.choice([1, 2, 3], 1500))
    table["y"] = table["price"] + rng.normal(0, 0.3, 1500)
    found = FCCN(**QUICK).evaluate(table, "price", "y", dose=True)
    best = found.metrics["recommendation"]
    assert (best["name"], best["clear"]) != ("3", True)
    assert found.metrics["dose_response"][2]["within_reach"] == pytest.approx(
        1 - found.metrics["overlap"]["no_overlap"]
    )


def test_the_verdict_has_five_lines_and_the_rest_is_on_request(evaluation):
    assert len(str(evaluation).splitlines()) == 5
    assert "The model is calibrated" in evaluation.details()
    assert "over the table's" not in evaluation.details()  # a sum of such an outcome means nothing


def test_rows_that_repeat_a_unit_are_not_called_people():
    table = trial().assign(state=np.arange(800) % 40)
    found = FCCN(**QUICK).evaluate(table, "arm", "y", cluster="state", design="observational")
    assert "per row" in str(found)
    assert not {"person", "people"} & set(found.details().replace(".", " ").split())
    assert "per county" in str(found.with_study({"row": "county/counties"}))


def test_a_relative_effect_is_the_ratio_less_one(evaluation):
    table = evaluation.summary()
    assert list(table) == ["estimate", "low", "high", "se"]
    relative = table.loc["relative_effect.1"]
    means = table.loc[["average_outcome.0", "average_outcome.1"], "estimate"]
    assert relative["estimate"] == pytest.approx(means.iloc[1] / means.iloc[0] - 1)
    assert relative["low"] < 0.1 < relative["high"]
    assert relative["se"] == pytest.approx(table.loc["average_effect.1", "se"] / 5, rel=0.1)
    assert "percent" in str(evaluation)


def test_a_yes_or_no_outcome_shows_its_risk_ratio(model):
    table = trial(4000).assign(y=lambda t: 1 * (t["y"] > 6))
    found = FCCN(**QUICK).evaluate(table, "arm", "y")
    risks = table.groupby("arm")["y"].mean()
    assert 1 + found.metrics["relative_effect"]["1"]["estimate"] == pytest.approx(risks[1] / risks[0], abs=0.1)
    assert "The risk ratio is 1." in str(found)
    assert "over the table's 4,000 people" in str(found)


def test_the_reports_figures_come_as_axes(evaluation):
    assert "per person" in evaluation.plot().get_xlabel()
    assert evaluation.plot("pit").get_xlabel() == "PIT"
    with pytest.raises(InputError, match="no figure"):
        evaluation.plot("event_study")


def test_a_bundle_is_valued_on_new_rows(model, tmp_path, ccn):
    model.export(tmp_path / "b")
    new = trial(4000, seed=1, varies=1.0).assign(extra=1.5)
    found = load(tmp_path / "b").evaluate(new, design="randomised")
    chosen = model.decide(new)["decision"]
    np.testing.assert_array_equal(found.scores["decision"], chosen)
    truth = (5 + new["x"] + chosen * (0.5 + new["z"])).mean()
    assert found.metrics["policy_value"]["estimate"] == pytest.approx(truth, abs=0.06)
    new.to_csv(tmp_path / "new.csv", index=False)
    said = ccn(
        "evaluate", tmp_path / "new.csv", "--bundle", tmp_path / "b", "--design", "randomised", "-o", tmp_path / "r"
    )
    assert str(found) in said


def test_signatures_show_the_roles_and_the_options():
    assert {"cluster", "event", "dose", "time", "budget"} <= set(inspect.signature(FCCN.fit).parameters)
    assert {"cluster", "cause"} <= set(inspect.signature(FCCN.evaluate).parameters)
    assert {"quantiles", "reasons", "after"} <= set(inspect.signature(FCCN().decide).parameters)


def test_cross_val_score_takes_the_treatment_by_metadata_routing():
    table = trial(300)
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_val_score(FCCN(**QUICK), table[["x", "z"]], table["y"], params={"treatment": table["arm"]}, cv=2)
    assert scores == pytest.approx([-(np.pi**-0.5)] * 2, abs=0.08)  # the CRPS of a standard normal


def test_polars_in_gives_polars_out(model):
    people = trial(5)
    scores = model.decide(pl.from_pandas(people))
    assert scores["decision"].to_list() == model.decide(people)["decision"].tolist()
    assert isinstance(scores, pl.DataFrame)
    assert "totals" in scores.attrs
    assert model.decide(pl.from_pandas(people).lazy()).equals(scores)


def test_a_column_with_one_unit_is_read_as_numbers(tmp_path):
    rng = np.random.default_rng(1)
    kilos = rng.normal(80, 15, 800)
    table = pd.DataFrame(
        {"mass": [f"{each:.2f} kg" for each in kilos], "arm": rng.binomial(1, expit((kilos - 80) / 15))}
    )
    table["y"] = kilos / 15 + rng.normal(0, 0.5, 800)
    FCCN(**QUICK).fit(table, "arm", "y").export(tmp_path / "b")
    bundle = load(tmp_path / "b")
    assert bundle.effect(table).mean() == pytest.approx(0, abs=0.12)
    assert bundle.decide({"mass": "90KG"})["mean_0"][0] == bundle.decide({"mass": 90})["mean_0"][0]
    with pytest.raises(InputError, match="must be numeric"):
        bundle.decide(table.assign(mass=table["mass"].str.replace("kg", "lb")))
    whole = [f"{each:.0f} kg" for each in kilos]
    for odd in (["170.5 lb"], ["not weighed"], ["<50 kg"] * 40, [f"{2.2 * each:.0f} lb" for each in kilos[:400]]):
        with pytest.raises(InputError, match="one unit throughout"):
            FCCN().fit(table.assign(mass=odd + whole[len(odd) :]), "arm", "y")
    bare = make_sample(table.assign(mass=["71.5", *whole[1:]]), Roles("arm", "y"))
    assert bare.covariates["mass"].iloc[0] == 71.5


def test_free_text_is_named_among_the_checks():
    table = trial(300).assign(notes=[f"seen again on day {day}" for day in range(300)])
    with pytest.warns(UserWarning, match=r"notes \(free text\)"):
        found = FCCN(**QUICK).evaluate(table, "arm", "y")
    assert "free text was not used" in str(found)


def test_doses_are_read_as_they_were_meant():
    table = trial(600).assign(arm=np.resize(np.float32([0.59, 0.79, 0.99]), 600).astype(float).round(12))
    table["z"] = np.where(table["arm"] < 0.6, 0.59, np.resize([0.59, 0.79], 600))  # another price, never above this
    table.loc[0, "arm"] = 9999
    sample = make_sample(table, Roles("arm", "y", dose=True))
    assert (sample.arms.values, len(sample)) == ((0.59, 0.79, 0.99), 599)
    assert sample.arms.at_doses("59%, 99%").values == (0.59, 0.99)


def test_a_percent_sign_is_read_on_the_scale_of_the_doses_that_were_tried():
    def arms(*doses):
        return make_sample(trial(600).assign(arm=np.resize(doses, 600)), Roles("arm", "y", dose=True)).arms

    assert arms(0, 5, 10).at_doses("0%,7%").values == (0, 7)
    assert arms(0, 0.05, 0.1).at_doses("0%,7%").values == (0, 0.07)
    with pytest.raises(InputError, match=r"1% could be 0\.01 or 1.*no percent sign"):
        arms(0, 0.5, 1.5).at_doses("0%,1%")
