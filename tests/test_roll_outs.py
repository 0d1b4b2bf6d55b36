"""A treatment that units start in different periods: the table of changes, the event study, and the model."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import expit

from ccn_tasks import FCCN, InputError, load
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample

ROLES = {"cluster": "store", "time": "year"}
QUICK = {"steps": 10, "members": 2}


def stores(units=300, seed=0, years=7):
    """Large stores grow faster, start more often, and gain more. The effect grows by half each year."""
    rng = np.random.default_rng(seed)
    size = rng.normal(size=units)
    start = np.where(rng.random(units) < expit(size), rng.integers(2, 5, units), 99)
    store, year = np.divmod(np.arange(units * years), years)
    after = year - start[store]
    effect = (after >= 0) * (1 + 0.5 * after) * (1 + 0.5 * size[store])
    sales = 3 * rng.normal(size=units)[store] + np.sin(year) + 0.3 * year * size[store] + effect
    table = pd.DataFrame({"store": store, "year": 2015 + year, "size": size[store], "open": 1 * (after >= 0)})
    return table.assign(sales=sales + rng.normal(0, 0.4, len(year))), after, effect


def effects(table, **roles):
    return make_sample(table, Roles("open", "sales", **ROLES | roles)).notes["roll_out"]["effects"]


@pytest.fixture(scope="module")
def model():
    return FCCN(steps=60, members=2).fit(stores()[0], "open", "sales", **ROLES)


def test_with_no_covariates_each_effect_is_callaway_and_sant_annas():
    table, after, _ = stores()
    wide = table.pivot(index="store", columns="year", values="sales").to_numpy()
    start = -after[::7]
    by_hand = []
    for cohort in (2, 3, 4):
        for year in range(1, 7):
            change = wide[:, year] - wide[:, min(year, cohort) - 1]
            gap = change[start == cohort].mean() - change[(start > year) & (start != cohort)].mean()
            by_hand += [(year - cohort, gap)] * (start == cohort).sum()
    by_hand = pd.DataFrame(by_hand, columns=["after", "gap"])
    found = effects(table.drop(columns="size"))
    by_period = {int(after): point["estimate"] for after, point in found["event_study"].items()}
    assert by_period == pytest.approx(by_hand.groupby("after")["gap"].mean().to_dict())
    assert found["effect_on_treated"]["1"]["estimate"] == pytest.approx(by_hand.query("after >= 0")["gap"].mean())
    assert found["earlier_trends"]["p"] < 0.01  # size is needed
    for point in found["event_study"].values():
        assert point["band"]["low"] < point["low"] < point["high"] < point["band"]["high"]


def test_covariates_allow_for_trends_that_differ():
    table, after, effect = stores()
    found = effects(table)
    truth = effect[after >= 0].mean()
    assert found["effect_on_treated"]["1"]["estimate"] == pytest.approx(truth, abs=0.1)
    assert found["plain_effect"]["1"]["estimate"] > truth + 0.4
    assert found["earlier_trends"]["p"] > 0.05


@pytest.mark.parametrize(
    "spelt",
    [
        lambda year: pd.to_datetime(year.astype(str)),
        lambda year: "31/01/" + year.astype(str),
        lambda year: "2020-" + (year - 2009).astype(str),
        lambda year: (year // 4).astype(str).str.zfill(4) + "q" + (year % 4 + 1).astype(str),
        lambda year: pd.Categorical(year.map(dict(enumerate("GFEDCBA", 2015))), list("GFEDCBA"), ordered=True),
    ],
)
def test_the_spelling_of_periods_and_the_order_of_rows_do_not_matter(spelt):
    table = stores(60)[0].drop(columns="size")
    other = table.assign(year=spelt(table["year"])).sample(frac=1, random_state=0)
    assert effects(other)["effect_on_treated"]["1"] == pytest.approx(effects(table)["effect_on_treated"]["1"])


def test_gaps_and_units_that_were_always_treated_add_no_bias():
    table, after, effect = stores(900)
    table.loc[table["store"] < 30, "open"] = 1
    table.loc[::13, "sales"] = np.nan
    sample = make_sample(table.sample(frac=0.85, random_state=0), Roles("open", "sales", **ROLES))
    found = sample.notes["roll_out"]["effects"]["effect_on_treated"]["1"]
    assert found["estimate"] == pytest.approx(effect[after >= 0].mean(), abs=0.15)
    assert "Treated rows left out" in sample.notes["not_covered"][0]


def test_one_treated_unit_gets_an_interval_as_wide_as_a_controls_noise():
    rng = np.random.default_rng(0)
    store, year = np.divmod(np.arange(40 * 20), 20)
    table = pd.DataFrame({"store": store, "year": year, "open": 1 * ((store == 0) & (year >= 8))})
    evaluation = FCCN().evaluate(table.assign(sales=5 * table["open"] + rng.normal(size=800)), "open", "sales", **ROLES)
    found = evaluation.metrics["effect_on_treated"]["1"]
    assert found["se"] == pytest.approx((1 + 1 / 12) ** 0.5, rel=0.25)
    assert found["low"] < 5 < found["high"]
    assert evaluation.metrics["recommendation"] is None
    assert "needs covariates" in str(evaluation)
    assert "after the start" in evaluation.html()


def test_the_model_knows_each_units_effect_in_each_period(model):
    _, after, _ = stores()
    waiting = pd.DataFrame({"size": [-1.0, 0.0, 1.0]})
    by_period = np.array([model.effect(waiting, after=k) for k in range(5)])
    assert by_period[:3] == pytest.approx(np.outer([1, 1.5, 2], [0.5, 1, 1.5]), abs=0.3)
    shares = np.bincount(after[after >= 0]) / (after >= 0).sum()
    assert model.effect(waiting) == pytest.approx(shares @ by_period, abs=0.02)
    assert model.predict(waiting, after=1)[1].std() == pytest.approx([0.4 * 2**0.5] * 3, rel=0.25)
    assert "change in sales" in model.decide(waiting).attrs["meaning"][0]
    with pytest.raises(InputError, match="from 0 to 4"):
        model.effect(waiting, after=5)


def test_bundles_graphs_and_commands_agree_with_the_model(model, tmp_path, ccn):
    waiting = pd.DataFrame({"size": np.linspace(-2, 2, 2500)})
    model.export(tmp_path / "b")
    waiting.to_csv(tmp_path / "waiting.csv", index=False)
    for after in ([], ["--after", 2]):
        expected = model.decide(waiting, {1: "y - 1.5"}, after=after[1] if after else None)["utility_1"]
        said = ccn(
            "score",
            tmp_path / "b",
            tmp_path / "waiting.csv",
            "-o",
            tmp_path / "s.csv",
            "--utility",
            "1: y - 1.5",
            *after,
        )
        assert "change in sales" in said
        np.testing.assert_allclose(pd.read_csv(tmp_path / "s.csv")["utility_1"], expected, atol=1e-3)
        ccn("compile", tmp_path / "b", "-o", tmp_path / "d.onnx", "--utility", "1: y - 1.5", *after)
        (found,) = onnxruntime.InferenceSession(tmp_path / "d.onnx").run(
            ["utility_1"], {"size": waiting["size"].to_numpy()}
        )
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert load(tmp_path / "b").evaluate(stores(seed=1)[0]).metrics["calibration"]["calibrated"]
    with pytest.raises(InputError, match="rows that the bundle was trained on"):
        load(tmp_path / "b").evaluate(stores()[0])
    with pytest.raises(InputError, match='"store" must hold each unit once'):
        load(tmp_path / "b").decide(stores()[0], budget=5)
    stores()[0].query("year == 2021").to_csv(tmp_path / "last.csv", index=False)
    with pytest.raises(InputError, match='"open" must show that no unit has started'):
        load(tmp_path / "b").decide(pd.read_csv(tmp_path / "last.csv"), budget=5)


def test_a_model_with_no_covariates_gives_the_event_study(tmp_path):
    table = stores(80)[0].drop(columns="size")
    FCCN(**QUICK).fit(table, "open", "sales", **ROLES).export(tmp_path / "b")
    expected = effects(table)["event_study"]["2"]["estimate"]
    assert load(tmp_path / "b").effect(table[:2], after=2) == pytest.approx([expected] * 2, abs=0.05)


def test_an_effect_that_grows_with_time_does_not_pass_for_one_that_differs_between_units():
    rng = np.random.default_rng(0)
    start = rng.choice([2, 4, 6, 8, 99], 300)
    size = (start.clip(0, 10) - 6) / 3 * (start < 99) + rng.normal(size=300)  # small stores start sooner
    store, year = np.divmod(np.arange(3000), 10)
    effect = 0.5 * np.maximum(year - start[store] + 1, 0)
    sales = rng.normal(size=300)[store] + effect + rng.normal(0, 0.3, 3000)
    table = pd.DataFrame({"store": store, "year": year, "size": size[store], "open": 1 * (effect > 0), "sales": sales})
    found = FCCN(**QUICK).evaluate(table, "open", "sales", subgroups=["size"], **ROLES).metrics
    assert found["average_effect"]["1"]["estimate"] == pytest.approx(effect[effect > 0].mean(), abs=0.1)
    assert found["subgroup_tests"][0]["p"] > 0.05


def test_the_changes_in_a_yes_or_no_outcome_are_evaluated_as_whole_numbers():
    table = stores(500)[0].assign(sales=lambda t: 1 * (t["sales"] > 1))
    found = FCCN(**QUICK).evaluate(table, "open", "sales", **ROLES).metrics
    assert found["distributions"]["outcomes"] == [-1, 0, 1]
    assert found["calibration"]["calibrated"]


def test_an_evaluation_says_where_to_roll_out_next_unless_earlier_trends_differ():
    table, _, _ = stores()
    asked = ROLES | {"budget": 60}
    evaluation = FCCN(**QUICK).evaluate(table, "open", "sales", **asked)
    assert str(evaluation).startswith("Choose unit by unit, within the budget of 60")
    assert evaluation.metrics["recommendation"]["people"] == 300
    noise = np.random.default_rng(0).uniform(size=300)[table["store"]]
    unadjusted = FCCN(**QUICK).evaluate(table.assign(size=noise), "open", "sales", **asked)
    assert unadjusted.metrics["recommendation"]["withheld"] == "earlier_trends"
    assert "Earlier trends differ" in unadjusted.html()


@pytest.mark.parametrize(
    ("change", "roles", "words"),
    [
        (lambda t: t.assign(open=t["open"].where(t.index % 70 != 69, 0)), {}, "stay on once"),
        (lambda t: t.assign(open=t.groupby("store")["open"].transform("max")), {}, "must be off in a unit's rows"),
        (lambda t: t.assign(began=t.groupby("store")["open"].transform("sum")), {}, '"began" all but gives away'),
        (lambda t: pd.concat([t, t[:1]]), {}, "each period once"),
        (lambda t: t.assign(year=t["year"].map(dict(enumerate("abcdefg", 2015)))), {}, "have an order"),
        (lambda t: t, {"cluster": None}, "--cluster or --id"),
        (lambda t: t, {"design": "within"}, 'cannot also have "design"'),
        (lambda t: t, {"time": None}, 'values of "year".*--time.*--design within'),
        (lambda t: t, {"time": None, "ignore": ["year"]}, "looks like a roll-out"),
    ],
)
def test_what_is_no_roll_out_or_an_undeclared_one_is_refused(change, roles, words):
    with pytest.raises(InputError, match=words):
        effects(change(stores(100)[0]), **roles)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.assign(open=t["open"].where(t["year"] < 2021, 0)),  # it goes off again
        lambda t: t.assign(open=t.groupby("store")["open"].transform("max") * (t["year"] > 2017)),  # one start
    ],
)
def test_other_panels_need_no_time(change):
    assert (
        make_sample(change(stores(100)[0]), Roles("open", "sales", cluster="store")).notes["design"]["name"] == "within"
    )


@pytest.mark.slow
@pytest.mark.xdist_group("prefect")
@pytest.mark.usefixtures("prefect_server")
def test_a_roll_out_is_retrained_scored_and_reviewed(study_file, tmp_path, monkeypatch):
    from ccn_tasks.flows.unattended import retrain
    from processes import ungate

    from ccn_tasks.operations import inbox, monitoring
    from ccn_tasks.study import read_study

    ungate(monkeypatch)
    keys = {"treatment": "open", "outcome": "sales", "id": "store", "time": "year", "after": 1, "settings": QUICK}
    path = study_file(stores()[0], **keys, operations={"outcomes": "outcomes.csv"})
    assert retrain(str(path))["outcome"] == "promoted"
    study = read_study(path)
    waiting = pd.DataFrame({"store": range(1000, 1200), "size": np.linspace(-1, 1, 200)})
    (tmp_path / "inbox").mkdir()
    waiting.to_csv(tmp_path / "inbox" / "a.csv", index=False)
    inbox.score_arrival(study, *inbox.arrivals(study))
    (scores,) = map(pd.read_csv, (tmp_path / "scores").glob("*.csv"))
    assert scores["uplift"].mean() == pytest.approx(1.5, abs=0.25)
    waiting.assign(sales=100).to_csv(tmp_path / "outcomes.csv")
    with pytest.raises(InputError, match="change_sales"):
        monitoring.review(study)
    waiting.assign(change_sales=scores["mean_1"] + np.resize([-0.5, 0.5], 200)).to_csv(tmp_path / "outcomes.csv")
    (review,) = monitoring.review(study)
    assert review["realised_value"]["estimate"] == pytest.approx(review["predicted_value"], abs=0.01)
