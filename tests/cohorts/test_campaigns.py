import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from studies import raw_inputs, shop

from ccn_tasks import InputError, load
from ccn_tasks.bundle.scorer import COMPILE_FROM
from ccn_tasks.decision.engines.certainty import benefit_bounds
from ccn_tasks.decision.expressions.language import Label
from ccn_tasks.decision.goal import Columns, Goal

COHORT = shop(COMPILE_FROM, seed=1).drop(columns=["arm", "spend"])
COHORT = COHORT.assign(tier=np.resize(["Gold", "gold", "Basic", None], len(COHORT)), cost=COHORT["age"] / 100)
GOAL = {
    "utility": ['cvar(y, 0.2) - 0.1 * (region == "North")', "E-Mail: mean(y) - 1.4 * std(y) - cost"],
    "eligible": ['E-Mail: tier == "Gold" or member == "yes"', "E-Mail: prob(y < 12) < 0.99"],
    "cost": "0.1 * y",
}


def flags(**options):
    listed = {name: given if isinstance(given, list) else [given] for name, given in options.items()}
    return [part for name, given in listed.items() for each in given for part in (f"--{name}", each)]


@pytest.fixture(scope="module")
def bundle(shop_bundle):
    return load(shop_bundle)


@pytest.fixture
def cohort(tmp_path):
    COHORT.to_csv(tmp_path / "cohort.csv", index=False)
    return tmp_path / "cohort.csv"


def test_a_campaign_is_the_same_from_the_command_line_as_from_the_model(cohort, shop_model, shop_bundle, ccn):
    out = cohort.with_name("out.parquet")
    printed = ccn("score", shop_bundle, cohort, *flags(**GOAL, budget=300, reasons=1, quantile=0.1), "-o", out)
    scores = pd.read_parquet(out)
    expected = shop_model.decide(COHORT, **GOAL, budget=300, reasons=1, quantiles=[0.1])
    pd.testing.assert_frame_equal(scores, expected, atol=2e-4)

    treated = scores["decision"] == "E-Mail"
    open = scores["eligible_E-Mail"]
    lead = scores["utility_E-Mail"] - scores["utility_control"]
    price = 0.1 * scores["mean_E-Mail"]
    assert not (open & ~(COHORT["tier"].str.lower().eq("gold") | COHORT["member"])).any()
    assert not (treated & ~open).any()
    np.testing.assert_allclose(scores["uplift"], lead * treated)
    np.testing.assert_allclose(scores["cost"], price * treated, atol=1e-5)
    np.testing.assert_allclose(scores["priority"], (lead / price).where(open), atol=1e-5)
    waiting = scores["priority"][~treated]
    assert waiting.min() < 0 < waiting.max() <= scores["priority"][treated].min()

    totals = expected.attrs["totals"]
    assert 298 < totals["spend"]["E-Mail"] == pytest.approx(scores["cost"].sum(), abs=0.01)
    assert totals["cutoff"] == pytest.approx(waiting.max(), abs=1e-4)
    assert totals["uplift"]["estimate"] == pytest.approx(scores["uplift"].sum(), abs=0.1)
    assert totals["ineligible"] == {"control": 0, "E-Mail": (~open).sum()}
    total = np.where(treated, scores["mean_E-Mail"], scores["mean_control"]).sum()
    assert f"Expected total outcome (spend): {total:,.0f} (95% range" in printed
    assert "higher utility is taken to be better" in printed


def test_the_range_of_the_total_allows_for_chance_and_for_the_model(bundle):
    total = bundle.decide(COHORT, rule='"control"').attrs["totals"]["outcome"]
    variance = bundle.predict(COHORT)["control"].var().sum() * (1 + len(COHORT) / bundle.members.arm_rows[0])
    assert total["high"] - total["estimate"] == pytest.approx(1.96 * np.sqrt(variance), rel=0.05)


@pytest.mark.parametrize("utility", ["E-Mail: y - 30 * cost / age - 1", "y > 12 + cost", "cvar(y, 0.3)"])
def test_a_large_cohort_gets_the_intervals_of_a_small_one(utility, bundle):
    large, small = (bundle.decide(rows, utility, interval=True)[:100] for rows in (COHORT, COHORT[:100]))
    np.testing.assert_allclose(large["gain_high"], small["gain_high"], atol=0.01)
    goal = Goal.of(bundle.arms, utility)
    best = (large["decision"] == "E-Mail").to_numpy(int)
    bounds = benefit_bounds(goal, list(bundle.predict(COHORT[:100]).values()), Columns(COHORT[:100]), best, 1 - best)
    np.testing.assert_allclose(large.filter(like="benefit").T, bounds, atol=0.02)


def test_reasons_name_what_drives_the_effect(bundle):
    cohort = COHORT[abs(COHORT["age"] - 45) > 10][:200]
    scores = bundle.decide(cohort, reasons=6)
    assert (scores["reason_1"] == "age").mean() > 0.9
    assert ((scores["contribution_1"] > 0) == (cohort["age"] > 45)).mean() > 0.9
    assert (scores["contribution_1"].abs() >= scores["contribution_2"].abs().fillna(0)).all()
    assert scores["reason_6"].isna().all()


@pytest.mark.parametrize("rule", [None, 'today: where(age > 30 and region != "East", "E-Mail", "control")'])
def test_a_compiled_graph_decides_as_the_bundle_does(rule, bundle, shop_bundle, tmp_path, ccn):
    cohort = COHORT[:200]
    path = tmp_path / "decision.onnx"
    ccn("compile", shop_bundle, *flags(**GOAL, rule=[rule] if rule else []), "-o", path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    inputs = raw_inputs(cohort) | {
        "tier": cohort["tier"].fillna("").to_numpy(object),
        "cost": cohort["cost"].to_numpy(),
    }
    found = dict(zip([out.name for out in session.get_outputs()], session.run(None, inputs), strict=True))
    expected = bundle.decide(cohort, **GOAL, rule=rule, budget=1e9)
    assert found["arm"].tolist() == expected["decision"].tolist()
    for output, name in {"gain": "gain", "uplift": "uplift", "/cost": "cost", "eligible_1": "eligible_E-Mail"}.items():
        np.testing.assert_allclose(found[output], expected[name], atol=2e-4)


@pytest.mark.parametrize("reference", ["control", "E-Mail"])
def test_nobody_is_treated_for_no_gain(reference, bundle, tmp_path):
    utility = "quantile(y > 100, 0.1)"
    assert set(bundle.decide(COHORT[:9], utility, reference=reference)["decision"]) == {reference}
    bundle.compile(tmp_path / "d.onnx", utility, reference=reference)
    assert set(onnxruntime.InferenceSession(tmp_path / "d.onnx").run(["arm"], raw_inputs(COHORT[:9]))[0]) == {reference}


def test_a_rule_is_followed_where_its_arm_is_open(bundle):
    options = {"rule": 'where(age < 40, "E-Mail", "control")', "eligible": "member"}
    mailed = (COHORT["age"] < 40) & COHORT["member"]
    assert (bundle.decide(COHORT, **options)["decision"] == "E-Mail").equals(mailed.rename("decision"))
    with pytest.raises(InputError, match=f"cover the rule, {mailed.sum()} in all"):
        bundle.decide(COHORT, **options, budget=10)
    with pytest.raises(InputError, match="cover the rule"):
        bundle.decide(COHORT[mailed][:1], **options, budget=0)


def test_exploring_draws_only_open_arms(bundle):
    scores = bundle.decide(COHORT, explore=0.5, eligible="member", interval=True)
    closed = scores[~COHORT["member"]]
    assert (closed["decision"] == "control").all()
    assert (closed["probability"] == 1).all()
    assert (closed[["gain", "gain_high", "benefit_high"]] == 0).all(axis=None)
    assert set(scores["probability"][COHORT["member"]]) == {0.25, 0.75}


def test_a_category_that_nobody_has_is_not_passed_over(bundle):
    with pytest.raises(InputError, match='Did you mean "North"'):
        bundle.decide(COHORT[:9], eligible='region != "Nroth"')
    with pytest.warns(UserWarning, match='No row has "Platinum" in column "tier"'):
        bundle.decide(COHORT[:9], eligible='tier == "Platinum"')


def test_scores_never_lose_their_id_in_silence(cohort, bundle, shop_bundle, ccn):
    renamed = COHORT[:5].rename(columns={"id": "client"})
    out = cohort.with_name("out.csv")
    renamed.to_csv(cohort, index=False)
    assert '"client" looks like one' in ccn("score", shop_bundle, cohort, "-o", out, fails=True)
    with pytest.warns(UserWarning, match='"client" looks like one'):
        bundle.decide(renamed)
    ccn("score", shop_bundle, cohort, "--id", "client", "-o", out)
    assert pd.read_csv(out, dtype=str)["client"].equals(renamed["client"])
    assert "Note" not in ccn("score", shop_bundle, cohort, "--id", "", "-o", out)
    renamed.drop(columns="client").to_csv(cohort, index=False)
    assert "the scores have no id" in ccn("score", shop_bundle, cohort, "-o", out)


def test_an_empty_cohort_gives_empty_scores(cohort, bundle, shop_bundle, ccn):
    options = GOAL | {"budget": 5, "reasons": 2, "explore": 0.1}
    names = list(bundle.decide(COHORT[:3], **options, interval=True, quantiles=[0.5]))
    assert list(bundle.decide(COHORT[:0], **options, interval=True, quantiles=[0.5])) == names
    COHORT[:0].to_csv(cohort, index=False)
    out = cohort.with_name("out.csv")
    assert "Scored 0 rows" in ccn(
        "score", shop_bundle, cohort, *flags(**options, quantile=0.5), "--interval", "-o", out
    )
    assert (list(pd.read_csv(out)), len(pd.read_csv(out))) == (names, 0)


def test_outputs_destroy_nothing_and_are_as_private_as_the_cohort(cohort, shop_bundle, ccn):
    precious = {path: path.read_bytes() for path in (cohort, shop_bundle / "model.onnx")}
    for path, content in precious.items():
        ccn("compile", shop_bundle, "-o", path, fails=True)
        ccn("score", shop_bundle, cohort, "-o", path, fails=True)
        assert path.read_bytes() == content
    cohort.chmod(0o600)
    ccn("score", shop_bundle, cohort, "-o", out := cohort.with_name("out.csv"))
    assert out.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("test", "cells", "expected"),
    [
        ("not missing(region)", ["North", "", "NaN", "Mars"], [1, 0, 0, 1]),
        ('k != ""', ["a", "", "N/A"], [1, 0, 0]),
        ('missing(k) or k == "a"', ["A", "", "b"], [1, 1, 0]),
        ("not missing(k)", [0.0, np.nan], [1, 0]),
        ('k == "01"', ["01", "1", "001", ""], [1, 0, 0, 0]),
        ('k == "1"', ["01", "1", "1.0"], [0, 1, 1]),
        ('k == "Aa"', ["AA", "Aa", "aa"], [0, 1, 0]),
    ],
)
def test_a_graph_and_python_agree_on_categories_and_gaps(test, cells, expected, bundle, tmp_path):
    name = "region" if "region" in test else "k"
    cohort = COHORT[: len(cells)].assign(**{name: cells})
    bundle.compile(tmp_path / "d.onnx", eligible=test)
    inputs = raw_inputs(cohort) | {name: cohort[name].to_numpy(object if isinstance(cells[0], str) else float)}
    assert onnxruntime.InferenceSession(tmp_path / "d.onnx").run(["eligible_1"], inputs)[0].tolist() == expected
    assert bundle.decide(cohort, eligible=test)["eligible_E-Mail"].tolist() == expected


@pytest.mark.parametrize(
    ("text", "levels", "expected"),
    [("01", ["01", "1"], [1, 0, 0, 0]), ("01", ["01", "02"], [1, 1, 0, 0]), ("A", ["A", "a"], [0, 0, 1, 0])],
)
def test_a_category_test_tells_apart_what_training_did(text, levels, expected):
    columns = Columns(pd.DataFrame({"k": ["01", "1", "A", "a"]}), levels={"k": levels})
    assert columns[Label("k", text)].tolist() == expected


def test_compile_names_an_option_that_it_cannot_take(bundle, tmp_path):
    with pytest.raises(InputError, match='cannot take "budget"'):
        bundle.compile(tmp_path / "d.onnx", budget=3)
    with pytest.raises(InputError, match='Did you mean "eligible"'):
        bundle.compile(tmp_path / "d.onnx", eligable="member")
