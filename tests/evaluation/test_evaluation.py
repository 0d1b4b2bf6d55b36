import json
import os
import warnings
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from scipy import stats
from studies import linear, made_up, shop

from ccn_tasks import FCCN, InputError
from ccn_tasks.datasets import truth
from ccn_tasks.evaluation import cross_fitting
from ccn_tasks.evaluation.inference import tails
from ccn_tasks.evaluation.report import drawing
from ccn_tasks.intervals import Averager
from ccn_tasks.outcome.support import Support

pytestmark = pytest.mark.slow

QUICK = FCCN(steps=60, members=2)


@pytest.fixture(scope="module")
def confounded():
    return QUICK.evaluate(*linear(1200), utility={1: "y - 1"}).metrics


def test_values_and_effects_match_the_truth_under_confounding(confounded, covers):
    assert covers(confounded["average_effect"]["1"], 1)
    assert covers(confounded["treat_all"]["0"], 0)
    assert covers(confounded["policy_value"], stats.norm.pdf(0))  # E max(x1, 0)
    assert covers(confounded["quantile_effects"]["1"]["0.9"], 1 + 1.2816 * (1.5 - np.sqrt(1.25)))
    thirds = [group["effects"]["1"] for group in confounded["subgroup_effects"] if group["column"] == "x1"]
    assert all(map(covers, thirds, (1 - 1.09, 1, 1 + 1.09)))
    assert confounded["verdict"]["beats_treat_all"]


def test_the_checks_and_the_explanation(confounded, covers):
    assert confounded["verdict"]["calibrated"]
    assert confounded["calibration"]["crps_gain"]["low"] > 0
    worst = confounded["overlap"]["balance"][0]
    assert (worst["covariate"], worst["before"] > 0.6, worst["after"] < 0.15) == ("x0", True, True)
    assert confounded["drivers"][0]["covariate"] == "x1"
    assert all(rule["if"][0].startswith("x1") for rule in confounded["tree"]["rules"])
    assert abs(confounded["tree"]["value_given_up"]["estimate"]) < 0.05
    assert confounded["budget"]["beats_chance"]
    assert covers(confounded["budget"]["curve"][-1]["outcome_gain"], 1)
    found = confounded["sensitivity"]
    assert found["curve"][0]["estimate"] == pytest.approx(confounded["advantage"]["estimate"], abs=1e-6)
    assert 1 < found["to_lose_significance"] < found["to_overturn"]


def test_no_advantage_is_claimed_without_an_effect(judge):
    x, arm, _ = linear(600)
    found = judge(
        pd.DataFrame(x).add_prefix("x").assign(arm=arm, spend=x[:, 0] + np.random.default_rng(1).normal(size=600))
    ).metrics
    assert not found["verdict"]["beats_treat_all"]
    assert not found["budget"]["beats_chance"]
    assert found["heterogeneity"]["p"] > 0.05


def test_no_overlap_gives_finite_numbers_and_says_so():
    x, _, y = linear(600)
    found = FCCN(steps=20, members=2).evaluate(x, x[:, 0] + x[:, 1] + x[:, 2] > 0, y).metrics
    assert "cannot compare" in found["verdict"]["headline"]
    assert abs(found["policy_value"]["estimate"]) < 5
    assert found["overlap"]["supported"] < 0.5
    assert found["unsupported_groups"]


def test_no_row_or_cluster_is_judged_by_a_model_that_saw_it(monkeypatch, stand_in):
    x, arm, y = linear(400)
    seen = []
    cluster = np.arange(400) // 10
    monkeypatch.setattr(cross_fitting, "fit", lambda sample, *rest, **options: seen.append(sample) or stand_in(sample))
    found = QUICK.evaluate(x, arm, y, cluster=cluster, utility=lambda y, row: y - row["x0"]).metrics
    unseen = [set(cluster) - set(cluster[sample.covariates.index]) for sample in seen]
    assert sorted(each for fold in unseen for each in fold) == list(range(40))
    assert found["study"]["units"] == 40
    with pytest.raises(InputError, match="at least 8 clusters"):
        QUICK.evaluate(x, arm, y, cluster=cluster % 3)


def test_slow_folds_go_to_other_processes_and_come_back_in_order(monkeypatch):
    jobs = [lambda at=at: (at, os.getpid()) for at in range(5)]
    assert {pid for _, pid in cross_fitting._on_all_cores(jobs)} == {os.getpid()}
    monkeypatch.setattr(cross_fitting, "WORTH_WORKERS", -1)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    order, pids = zip(*cross_fitting._on_all_cores(jobs), strict=True)
    assert order == tuple(range(5))
    assert os.getpid() not in pids[1:]


def test_errors_grow_with_clusters_and_follow_weights():
    values = np.random.default_rng(0).normal(size=50)
    alone = Averager.of(np.ones(50), np.arange(50))
    assert alone.error(values) == pytest.approx(stats.sem(values))
    assert Averager.of(np.ones(500), np.arange(500) % 50).error(np.tile(values, 10)) == pytest.approx(stats.sem(values))
    assert Averager.of(np.array([3.0, 1]), np.arange(2)).mean(np.array([0, 4])) == 1


def test_sensitivity_tails_match_the_normal_formula():
    outcome = made_up(Support(0.0, 1.0), members=1, components=1)
    found = tails.tails(*outcome.nodes(tails.NODES))
    s = tails.STRENGTHS[:, None]
    reach = (s - 1 / s) * stats.norm.pdf(stats.norm.ppf(s / (1 + s))) * outcome.std()
    np.testing.assert_allclose(found[:, 1], [-reach, reach], rtol=0.03, atol=1e-6)


def test_auc_and_accuracy():
    found = truth.decision_metrics(np.array([-2.0, 1, 0.5, 3]), np.array([-1.0, -1, 1, 1]), "u")
    assert found == {"auc_u": 0.75, "accuracy_u": 0.75}


def test_the_command_writes_a_report_in_which_names_stay_text(tmp_path, ccn):
    name = "<script>alert(1)</script> $a^$"
    table = shop(500).rename(columns={"age": name}).assign(p=0.5, w=np.arange(500) % 3 + 1)
    table.replace({"E-Mail": "<img src=x>"}).to_csv(tmp_path / "t.csv", index=False)
    roles = ["--treatment", "arm", "--outcome", "spend", "--propensity", "p", "--weight", "w"]
    printed = ccn(
        "evaluate", tmp_path / "t.csv", *roles, "--budget", 100, "--steps", 30, "--members", 2, "-o", tmp_path / "out"
    )
    assert f"Covariates: {name}, income" in printed
    found = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert found["advantage"]["low"] < found["advantage"]["estimate"] < found["advantage"]["high"]
    assert 95 <= found["budget"]["spent"] <= 100
    assert found["overlap"]["propensity"] == "known"

    tags = []
    words = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attrs: tags.append((tag, dict(attrs)))
    parser.handle_data = words.append
    parser.feed((tmp_path / "out" / "report.html").read_text("utf-8"))
    assert name in "".join(words)
    assert found["verdict"]["headline"] in "".join(words)
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    pictures = [attributes["src"] for tag, attributes in tags if tag == "img"]
    assert len(pictures) >= 7
    assert all(source.startswith("data:image/svg+xml") for source in pictures)


@pytest.mark.parametrize("ending", ["dta", "sav"])
def test_the_command_uses_a_files_labels_and_asks_for_a_reference_first(tmp_path, ccn, monkeypatch, stand_in, ending):
    table = shop(300)[["arm", "spend", "age"]].replace({"control": "Letter"})
    write = pyreadstat.write_dta if ending == "dta" else pyreadstat.write_sav
    write(table, path := tmp_path / f"t.{ending}", column_labels={"spend": "Sales ($)", "age": "Age at entry"})
    monkeypatch.setattr(cross_fitting, "fit", lambda sample, settings, **options: print("Fitting") or stand_in(sample))
    monkeypatch.setattr("ccn_tasks.processes.in_processes", lambda jobs: enumerate(job() for job in jobs))
    monkeypatch.setattr(drawing, "render", lambda draw, kind: b"")
    words = ["--title", "Spring", "--label", "age: Age (years)", "--label", "letter: A letter"]
    printed = ccn("evaluate", path, "--treatment", "arm", "--outcome", "spend", *words, "-o", tmp_path / "out")
    assert printed.index("--reference") < printed.index("Fitting")
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert all(text in page for text in ("<h1>Spring</h1>", "Average Sales ($)", "Age (years) &gt;", "<td>A letter"))


def test_python_takes_labels_and_warns_of_no_reference_before_any_fit(monkeypatch, stand_in):
    table = shop(300).drop(columns="id").replace({"control": "Letter"})
    monkeypatch.setattr(cross_fitting, "fit", None)
    with pytest.raises(UserWarning, match="reference"), warnings.catch_warnings(action="error"):
        QUICK.evaluate(table, "arm", "spend")
    monkeypatch.setattr(cross_fitting, "fit", lambda sample, settings, **options: stand_in(sample))
    evaluation = FCCN(reference="Letter").evaluate(table, "arm", "spend", title="Spring", label={"spend": "sales"})
    assert evaluation.metrics["study"]["title"] == "Spring"
    assert "average sales" in evaluation.metrics["verdict"]["headline"]
