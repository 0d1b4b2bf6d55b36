import json
import shutil
import stat

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from studies import linear, raw_inputs, shop

from ccn_tasks import FCCN, InputError, load, read_table
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.decision.allocation import Allocator, hull
from ccn_tasks.decision.expressions.language import Expression
from ccn_tasks.designs.identifications.propensities import known_propensities

COHORT = shop(200, seed=1).drop(columns=["arm", "spend"])
POLICY = {"utility": {"E-Mail": "y - 0.5"}, "cost": "2", "eligible": 'region != "North"'}
FIT = ["--treatment", "arm", "--outcome", "spend", "--id", "id", "--steps", "20", "--members", "2"]


@pytest.fixture
def kept(shop_bundle, tmp_path):
    shutil.copytree(shop_bundle, tmp_path / "bundle")
    (tmp_path / "bundle" / "policy.json").write_text(json.dumps(POLICY))
    return tmp_path / "bundle"


@pytest.mark.parametrize(
    ("given", "followed"),
    [
        ({"budget": 40}, POLICY | {"budget": 40}),
        ({"utility": "-y", "cutoff": 0.1}, POLICY | {"utility": "-y", "cutoff": 0.1}),
        ({"eligible": "", "cost": []}, {"utility": POLICY["utility"]}),
    ],
)
def test_a_caller_overrides_the_stored_policy_key_by_key(kept, shop_bundle, given, followed):
    pd.testing.assert_frame_equal(load(kept).decide(COHORT, **given), load(shop_bundle).decide(COHORT, **followed))


def test_fit_keeps_a_policy_and_edits_last_until_a_later_fit_gives_their_keys(ccn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shop(200).to_csv("shop.csv", index=False)
    assert '"price"' in ccn("fit", "shop.csv", *FIT, "--utility", "E-Mail: y - price", "--budget", 5, "-o", "b")
    file = tmp_path / "b" / "policy.json"
    stored = json.loads(file.read_text())
    assert (stored["utility"], stored["budget"]) == ({"E-Mail": "y - price"}, 5)
    assert "give the cutoff" in ccn("compile", "b", "-o", "graph.onnx", fails=True)

    file.write_text(edited := json.dumps(stored | {"eligible": "age > 30", "cost": "3"}))
    assert "Policy: cost 4; eligible age > 30\n" in ccn("fit", "shop.csv", *FIT, "--cost", 4, "-o", "b")
    assert [path.read_text() for path in (tmp_path / "b").glob("policy.edited-*")] == [edited]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"eligibel": "age > 1"}', 'Did you mean "eligible"'),
        ('{"eligible": "age > 1", "eligible": "age < 9"}', "repeated"),
        ('{"budget": "much"}', "must be a number"),
        ('{"utility": "y +"}', "cannot be read"),
        ("[]", "must have the keys"),
        ("utility: y", "Expecting value"),
    ],
)
def test_a_slip_in_the_policy_file_is_named(kept, text, message):
    (kept / "policy.json").write_text(text)
    with pytest.raises(InputError, match=f"policy.json.*{message}"):
        load(kept).decide(COHORT)


def test_a_cutoff_gives_people_who_come_alone_what_the_budget_gave_them(kept):
    together = load(kept).decide(COHORT, budget=60)
    alone = load(kept).decide(COHORT.to_dict("records"), cutoff=together.attrs["totals"]["cutoff"])
    assert (together["decision"] == "E-Mail").sum() == 30
    assert alone["decision"].equals(together["decision"])


@pytest.mark.parametrize("utility", ["y > 2", "min(y, 2)", "1000 * (y < 25)", "where(y > 2, 5, -5)", "prob(y > 25)"])
def test_a_gain_within_rounding_is_a_tie_at_any_size_of_cohort(shop_bundle, utility):
    for rows in (200, 2000):
        scores = load(shop_bundle).decide(shop(rows), utility, budget=rows)
        assert (set(scores["decision"]), scores["gain"].max()) == ({"control"}, 0)


@pytest.mark.parametrize("utility", ["1e-12 * y", "y + 1e8", lambda y: y + 1e6, lambda y: 1e-12 * y])
def test_a_real_gain_counts_in_any_units(shop_bundle, utility):
    assert load(shop_bundle).decide(COHORT, utility)["decision"].equals(load(shop_bundle).decide(COHORT)["decision"])


def test_an_explored_row_at_the_cutoff_is_recommended_what_it_would_have_got():
    table = np.array([np.zeros(6), np.ones(6)])
    unforced = hull(table, table)
    drawn = np.array([False, True, False, False, False, True])  # the reference arm, which costs nothing
    steps = unforced._replace(cost=unforced.cost * ~drawn[:, None])
    assert Allocator.of(steps, 3).assign(steps, unforced).tolist() == [1, 1, 1, 1, 0, 0]


def test_a_propensity_that_fits_both_readings_is_asked_about():
    rng = np.random.default_rng(0)
    chance = np.where(rng.random(3000) < 0.95, 0.95, 0.05)
    arm = (rng.random(3000) < chance).astype(int)
    table = pd.DataFrame({"logged": np.where(arm, chance, 1 - chance), "of_mail": chance, "even": 0.5})

    def read(given):
        return known_propensities(table, [given], Arms(("control", "mail"), 0), arm, Spelling())[0][:, 1]

    with pytest.raises(InputError, match='"mail:logged", "assigned:logged"'):
        read("logged")
    np.testing.assert_allclose([read("assigned:logged"), read("mail:of_mail")], [chance, chance])
    assert set(read("even")) == {0.5}


@pytest.mark.parametrize(
    ("named", "plain"),
    [
        ({"utility": "log(max(Spend, 1))"}, {"utility": "log(max(y, 1))"}),
        ({"utility": 'y - (arm == "e-mail")'}, {"utility": {"E-Mail": "y - 1"}}),
        ({"cost": "0.1 * spend", "budget": 20}, {"cost": "0.1 * y", "budget": 20}),
        ({"eligible": "prob(spend > 14) > 0.5"}, {"eligible": "prob(y > 14) > 0.5"}),
    ],
)
def test_the_names_of_the_outcome_and_the_treatment_mean_the_candidates(shop_model, named, plain):
    past = shop(200, seed=1)
    pd.testing.assert_frame_equal(shop_model.decide(past, **named), shop_model.decide(COHORT, **plain))
    assert shop_model.decide(past, rule="arm")["decision"].tolist() == past["arm"].tolist()


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"utility": "y > spend"}, "both as y and as"),
        ({"utility": "y - arm"}, "the arms have names"),
        ({"utility": 'y - (arm == "Mail")'}, "no arm"),
        ({"eligible": "spend > 10"}, "known before the outcome"),
        ({"eligible": 'region != "Nroth"'}, 'Did you mean "North"'),
        ({"eligible": "joined > 15/10/2022"}, "looks like a date"),
        ({"cutoff": -1}, "zero or more"),
    ],
)
def test_every_caller_refuses_the_same_slips(shop_bundle, tmp_path, policy, message):
    callers = [
        lambda: load(shop_bundle).decide(shop(50), **policy),
        lambda: load(shop_bundle).compile(tmp_path / "graph.onnx", **policy),
        lambda: FCCN().fit(shop(), "arm", "spend", id="id", **policy),
        lambda: FCCN().evaluate(shop(), "arm", "spend", id="id", **policy),
    ]
    for call in callers:
        with pytest.raises(InputError, match=message):
            call()


def test_a_date_needs_no_quotes():
    assert Expression("joined > 2022-01-05").tree == Expression('joined > "2022-01-05"').tree
    assert Expression('code == "x 2022-10-15" or `2022/1/2` > 2022 - 10 - 15').columns == ["2022/1/2", "code"]


@pytest.mark.parametrize("reduce", [lambda y: np.quantile(y, 0.9, axis=0), lambda y: y.max(0), lambda y: y[0]])
def test_a_function_of_all_the_outcomes_is_refused(shop_model, reduce):
    with pytest.raises(InputError, match="elementwise"):
        shop_model.decide(COHORT[:3], reduce)


@pytest.mark.parametrize(
    ("text", "is_label"),
    [
        ("n,market\n1,EU\n2,NA\n3,APAC\n", True),
        ("n,market\n1,Europe\n2,NA\n,Asia\n", True),
        ('"n","market"\n1,"Europe"\n2,"NA"\nNA,"Asia"\n', True),
        ('"n","market"\n1,"EU"\n2,NA\n3,"APAC"\n', False),
        ("n,market\n1,EU\n2,NA\nNA,APAC\n", False),
        ("n,market\n1,Europe\n2,NA\n3,Asia\n", False),
        ("n,market\n1,M\n2,NA\n3,F\n", False),
    ],
)
def test_na_is_a_label_where_the_file_shows_it(tmp_path, text, is_label):
    header, rows = text.split("\n", 1)
    (tmp_path / "t.csv").write_text(f"{header}\n{rows * 5}")
    assert (read_table(tmp_path / "t.csv")["market"].iloc[1] == "NA") == is_label


@pytest.mark.parametrize(
    ("labels", "tests", "open"),
    [
        (["EU", "NA", "APAC"], ['market != "EU"'], [False, True, True]),
        (["EU", "NA", "APAC"], ["not missing(market)"], [True, True, True]),
        (["Europe", "NA", "Asia"], ['market != "Europe"'], [False, False, True]),
        (["Europe", "NA", "Asia"], ['market != "Europe"', 'market in ("NA", "Europe")'], [False, True, False]),
    ],
)
def test_na_is_a_label_among_codes_or_where_the_policy_names_it(shop_model, labels, tests, open):
    people = COHORT[:3].assign(market=labels, income=1000)
    assert shop_model.decide(people, eligible=tests)["eligible_E-Mail"].tolist() == open


def test_a_covariate_keeps_north_america_apart_from_its_gaps(tmp_path):
    table = shop(300).replace({"region": {"North": "NA", "South": "EU", "East": None}})
    FCCN(steps=20, members=2).fit(table, "arm", "spend", id="id", eligible='region != "EU"').export(tmp_path / "b")
    scores = load(tmp_path / "b").decide(table)
    assert scores["eligible_E-Mail"].tolist() == (table["region"] == "NA").tolist()
    assert {"", "NA", "EU"} == set(load(tmp_path / "b").encoder.categories[0].levels)


def test_a_graph_reads_labels_as_python_does_and_is_as_private_as_its_bundle(shop_bundle, tmp_path):
    shutil.copytree(shop_bundle, tmp_path / "bundle")
    (tmp_path / "bundle" / "model.onnx").chmod(0o600)
    bundle = load(tmp_path / "bundle")
    status = [
        "won't pay",
        " WON\u2019T  Pay. ",
        "\uff57on't\u00a0pay",
        "won't",
        "",
        " nULL ",
        "caf\u00e9",
        "CAFE\u0301",
        "7.0",
    ]
    people = COHORT[: len(status)].assign(status=status, region=["nOrth ", "South.", "Mars"] * 3)
    eligible = 'status not in ("won\'t pay", "Caf\u00e9", "7")'
    bundle.compile(tmp_path / "graph.onnx", eligible=eligible)
    inputs = raw_inputs(people) | {"status": np.array(status, object)}
    at = bundle.arms.index("E-Mail")
    open, mean = onnxruntime.InferenceSession(tmp_path / "graph.onnx").run([f"eligible_{at}", f"mean_{at}"], inputs)
    scores = bundle.decide(people, eligible=eligible)
    assert open.tolist() == scores["eligible_E-Mail"].tolist() == [each == "won't" for each in status]
    np.testing.assert_allclose(mean, scores["mean_E-Mail"], rtol=1e-5)
    assert stat.S_IMODE((tmp_path / "graph.onnx").stat().st_mode) == 0o600


def test_support_is_judged_on_the_open_arms_and_has_a_cause(tmp_path):
    X, _, y = linear()
    arm = X[:, 0] + 0.5 * np.random.default_rng(0).normal(size=len(X)) > 0
    FCCN(steps=20, members=2).fit(X, arm, y).export(tmp_path / "b")
    people = np.array([[0, 0, 0, 0], [-2.5, 0, 0, 0], [0, 99, 0, 0]])
    scores = load(tmp_path / "b").decide(people)
    assert scores["supported"].tolist() == [True, False, False]
    assert scores.attrs["totals"]["unsupported"] == {
        '"x1" is far outside the range of training': 1,
        'people like them seldom got "True"': 1,
    }
    assert load(tmp_path / "b").decide(people, eligible="x0 > -1")["supported"].tolist() == [True, True, False]


def test_read_table_leaves_a_column_of_nothing_but_na_for_the_model_to_read(tmp_path):
    (tmp_path / "t.csv").write_text("n,market\n1,NA\n2,NA\n")
    assert read_table(tmp_path / "t.csv")["market"].tolist() == ["NA", "NA"]
    (tmp_path / "t.csv").write_text("n,market\nNA,NA\n2,NA\n")
    assert read_table(tmp_path / "t.csv")["market"].isna().all()
