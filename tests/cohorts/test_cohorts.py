import subprocess

import numpy as np
import pandas as pd
import pytest
from studies import shop

from ccn_tasks import InputError, load
from ccn_tasks.bundle import scorer
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.files import delimited
from ccn_tasks.decision import totals
from ccn_tasks.decision.request import Request

COHORT = shop(3000, seed=1).drop(columns=["arm", "spend"]).assign(v=12.0)


@pytest.fixture
def cohort(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", 1 << 14)  # many batches
    COHORT.to_csv(tmp_path / "cohort.csv", index=False)
    return tmp_path / "cohort.csv"


def read(path):
    return pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path, dtype={"id": str, "cost": float})


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_streamed_scores_are_the_models(name, cohort, shop_model, shop_bundle, ccn):
    (few := COHORT[:800]).to_csv(cohort, index=False)
    utility = ["--utility", "-exp(-y / 10)", "--utility", "E-Mail:y > v"]
    ccn("score", shop_bundle, cohort, *utility, "--quantile", 0.05, "--interval", "-o", out := cohort.with_name(name))
    expected = shop_model.decide(few, utility[1::2], quantiles=[0.05], interval=True)
    rough = expected.filter(regex="^(gain|benefit)_").columns
    pd.testing.assert_frame_equal(read(out).drop(columns=rough), expected.drop(columns=rough), atol=2e-4)
    pd.testing.assert_frame_equal(read(out)[rough], expected[rough], atol=5e-3)
    assert (expected["gain_low"] < expected["gain"]).all()
    assert {"q0.05_control", "benefit_high"} < set(expected)


@pytest.mark.parametrize(
    "utility",
    ["log(max(y, 0) + 1)", "-exp(-y / v)", "cvar(y - v, 0.1)", "mean(y) - 0.5 * std(y)", "quantile(sqrt(y), v / 60)"],
)
def test_graphs_give_the_intervals_that_numpy_does(utility, shop_bundle, monkeypatch):
    bundle = load(shop_bundle)
    few = COHORT[:40].assign(v=np.linspace(8, 14, 40))
    expected = bundle.decide(few, utility, interval=True)
    monkeypatch.setattr(scorer, "COMPILE_FROM", 1)
    assert {"disagreement", "benefit"} < set(bundle.scoring(Request(utility, interval=True), 1).engine.programs)
    found = bundle.decide(few, utility, interval=True)
    np.testing.assert_allclose(*(each["gain_high"] - each["gain"] for each in (found, expected)), rtol=0.01)
    np.testing.assert_allclose(found.filter(like="benefit"), expected.filter(like="benefit"), atol=0.04)


def test_a_budget_holds_across_batches(cohort, shop_bundle, ccn):
    ccn("score", shop_bundle, cohort, "--cost", "age / 50", "--budget", 400, "-o", out := cohort.with_name("out.csv"))
    scores = read(out)
    cost = COHORT["age"] / 50
    treated = scores["decision"] == "E-Mail"
    worth = (scores["utility_E-Mail"] - scores["utility_control"]) / cost
    assert 398.5 < cost[treated].sum() <= 400
    assert worth[treated].min() >= worth[~treated].max() - 1e-9


def test_exploring_is_seeded_and_records_true_probabilities(shop_bundle):
    bundle = load(shop_bundle)
    scores = bundle.decide(COHORT, explore=0.2)
    followed = scores["decision"] == scores["recommended"]
    np.testing.assert_allclose(scores["probability"], np.where(followed, 0.9, 0.1))
    assert followed.mean() == pytest.approx(0.9, abs=0.02)
    assert bundle.decide(COHORT[::-1], explore=0.2)["decision"].sort_index().equals(scores["decision"])
    assert not bundle.decide(COHORT, explore=0.2, seed=1)["decision"].equals(scores["decision"])
    assert (bundle.decide(COHORT, explore=0.2, budget=600)["decision"] == "E-Mail").sum() == 600


def test_long_whole_number_ids_with_gaps_come_back_exactly(shop_bundle, tmp_path, ccn):
    ids = pd.array([2**60 + 1, None, 3], "Int64")
    COHORT[:3].assign(id=ids).to_parquet(tmp_path / "c.parquet")
    ccn("score", shop_bundle, tmp_path / "c.parquet", "-o", tmp_path / "s.csv")
    assert [line.split(",")[0] for line in (tmp_path / "s.csv").read_text().splitlines()[1:]] == [
        str(2**60 + 1),
        "",
        "3",
    ]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (COHORT.drop(columns="age"), [], 'needs the column "age"'),
        (
            COHORT.assign(age=[*COHORT["age"][:-1], "forty"]),
            [],
            'must be numeric, as it was in training, but row 3001 holds "forty"',
        ),
        (COHORT.assign(joined=45000), [], "must hold dates"),
        (COHORT, ["--utility", "y - w"], 'needs the column "w"'),
        (COHORT, ["--utility", "log(y - v)"], "must be finite"),
        (COHORT, ["--cost", "2"], "Costs need a budget"),
        (COHORT, ["--cost", "-1", "--budget", 5], "not negative"),
        (COHORT, ["--quantile", 95], "between 0 and 1"),
    ],
)
def test_bad_input_leaves_earlier_scores_whole(table, options, message, cohort, shop_bundle, ccn):
    table.to_csv(cohort, index=False)
    (out := cohort.with_name("out.csv")).write_text("earlier")
    assert message in ccn("score", shop_bundle, cohort, *options, "-o", out, fails=True)
    assert out.read_text() == "earlier"
    assert len(list(out.parent.iterdir())) == 2


def test_scores_never_replace_their_cohort(cohort, shop_bundle, ccn):
    assert "must not replace the cohort" in ccn(
        "score", shop_bundle, cohort, "-o", cohort.parent / "." / cohort.name, fails=True
    )


def test_a_write_that_fails_midway_leaves_earlier_scores_whole(cohort, shop_bundle):
    (out := cohort.with_name("out.csv")).write_text("earlier")
    command = ["sh", "-c", 'ulimit -f 64; exec "$@"', "-", "ccn", "score", shop_bundle, cohort, "-o", out]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, out.read_text()) == (1, "earlier")
    assert "File too large" in done.stderr


@pytest.mark.parametrize("utility", ["(y - v) * (y > 11)", lambda y, row: y * row["v"]], ids=["expression", "function"])
def test_totals_do_not_depend_on_the_batches_or_the_parts(utility, shop_bundle, monkeypatch):
    monkeypatch.setattr(totals, "MOST_WAITING", 3)
    bundle = load(shop_bundle)
    few = COHORT[:100].assign(v=np.linspace(1, 30, 100))
    expected = bundle.decide(few, utility).attrs["totals"]
    scoring = bundle.scoring(Request(utility), len(few))
    summary = scoring.empty_summary()
    for part in (few[:75], few[75:]):
        summary.merge(scoring.score_batches([part[at : at + 15] for at in range(0, len(part), 15)], lambda _: None))
    for kind in ("outcome", "utility", "uplift"):
        assert scoring.describe(summary, None)[kind] == pytest.approx(expected[kind])


def test_categories_read_as_dictionaries_score_as_text_does(shop_bundle, tmp_path, ccn):
    people = COHORT[:60].astype({"region": "str"})
    people["region"] = ["North", " north", "NA", "Mars", None] * 8 + ["South"] * 10 + [None] * 10
    (tmp_path / "parts").mkdir()
    for at, rows in enumerate((people[:0], people[:40], people[40:50], people[50:].assign(region=np.nan))):
        rows.to_parquet(tmp_path / "parts" / f"{at}.parquet", index=False, row_group_size=7)
    ccn("score", shop_bundle, tmp_path / "parts", "-o", tmp_path / "out.parquet")
    bundle = load(shop_bundle)
    expected = bundle.decide(people)
    pd.testing.assert_frame_equal(read(tmp_path / "out.parquet"), expected)
    header = Header(people.columns)
    assert "region" in bundle.scoring(Request(), 1).plain_categories(header)
    assert "region" not in bundle.scoring(Request(eligible='region == "North"'), 1).plain_categories(header)


@pytest.mark.parametrize("output", ["scores.parquet", "scores/"])
def test_pandas_reads_integer_ids_exactly_though_a_late_one_is_missing(output, tmp_path, shop_bundle, ccn):
    ids = pd.Series([2**60 + 1, 2**60 + 2, None, 2**60 + 3], dtype="Int64", name="id")
    (tmp_path / "parts").mkdir()
    for start in (0, 2):
        COHORT[:4].assign(id=ids)[start : start + 2].to_parquet(tmp_path / "parts" / f"{start}.parquet")
    ccn("score", shop_bundle, tmp_path / "parts", "-o", f"{tmp_path}/{output}")
    pd.testing.assert_series_equal(pd.read_parquet(tmp_path / output)["id"], ids)


@pytest.mark.parametrize("first", [2**53, 2**60, -(2**60)])
def test_a_large_id_in_an_expression_must_be_quoted(first, shop_model):
    people = COHORT[:3].assign(id=first + np.arange(3))
    with pytest.raises(InputError, match="Put an id in quotes"):
        shop_model.decide(people, eligible=f"id == {first}")
    assert shop_model.decide(people, eligible=f'id == "{first}"')["eligible_E-Mail"].tolist() == [True, False, False]
