"""The retraining flow."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from processes import object_store, open_to_others, ungate, without_data_docs, without_reports
from studies import shop

from ccn_tasks import InputError, load, storage
from ccn_tasks.bundle.manifest import seal
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.operations import promotion
from ccn_tasks.operations.store import Store
from ccn_tasks.pipeline import staleness
from ccn_tasks.pipeline.stages import train as training
from ccn_tasks.study import read_study

pytestmark = pytest.mark.slow

OLD_BUNDLE = Path(__file__).parents[1] / "bundle" / "format-2" / "bundle"


def on_the_server(test):
    return pytest.mark.slow(pytest.mark.usefixtures("prefect_server")(pytest.mark.xdist_group("prefect")(test)))


def retrain(study):
    from ccn_tasks.flows import unattended

    return unattended.retrain(str(study))


def held(table):
    return splits.permanent_holdout(splits.label_keys(table["id"]))


def uncalibrated(table):
    return table.assign(spend=table["spend"] + 3 * held(table))


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def ungated(monkeypatch):
    ungate(monkeypatch)


@pytest.fixture
def unreported(monkeypatch):
    without_reports(monkeypatch)


@pytest.fixture
def trained(monkeypatch):
    """The samples that have been fitted."""
    samples = []
    fit = training.fit
    monkeypatch.setattr(training, "fit", lambda sample, settings: samples.append(sample) or fit(sample, settings))
    return samples


@on_the_server
def test_the_promoted_bundle_has_a_report_of_its_policy_on_the_holdout(study_file, store, ungated):
    table = shop(700).assign(price=0.5)
    result = retrain(study_file(table, utility={"E-Mail": "spend - price"}, budget=200, label={"spend": "sales"}))
    metrics = storage.read_json(store.path("reports", store.current(), "metrics.json"))
    assert result["report"] == store.path("reports", store.current(), "report.html")
    assert (metrics["study"]["rows"], metrics["study"]["utility"]["E-Mail"]) == (held(table).sum(), "spend - price")
    assert metrics["study"]["folds"] == 2  # so that the policy tree is not valued on the rows that it was learned from
    assert "average sales" in metrics["verdict"]["headline"]
    assert metrics["budget"]["spent"] == pytest.approx(200, abs=6)
    assert metrics["advantage_over"]["control"]["estimate"] == pytest.approx(1.5 * 200 / 700, abs=0.25)


@on_the_server
def test_promotion_skipping_rejection_and_rollback(study_file, tmp_path, store, trained, ccn, monkeypatch, ungated):
    grown = shop(700)
    study = study_file(grown[:300], utility="y - a_column_of_cohorts")
    (tmp_path / "shop.csv").chmod(0o600)
    assert ccn("retrain", study).startswith("Promoted")
    assert open_to_others(tmp_path / "store") == []
    first = store.current()
    assert "values the outcome alone" in (tmp_path / "store" / "reports" / first / "report.html").read_text()
    assert load(tmp_path / "store").policy.utility == "y - a_column_of_cohorts"
    without_reports(monkeypatch)
    assert retrain(study_file(grown[:300]))["outcome"] == "skipped"
    assert not load(store.path("bundles", first)).policy
    suite = tmp_path / "store" / "bundles" / first / "expectations.json"
    rule = {"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "id"}}
    suite.write_text(json.dumps(store.load().suite | {"expectations": [*store.load().suite["expectations"], rule]}))
    second = retrain(study_file(grown))
    assert rule in store.load().suite["expectations"]
    assert (second["outcome"], store.current()) == ("promoted", second["bundle"])

    misled = grown.assign(age=grown["age"].where(held(grown), grown["age"].to_numpy()[::-1]))
    worse = retrain(study_file(misled))
    assert (worse["outcome"], "CRPS is worse" in worse["reason"]) == ("rejected", True)
    assert store.current() == second["bundle"]
    assert len(trained) == 3
    assert not any(splits.permanent_holdout(sample.key).any() for sample in trained)

    assert first in ccn("rollback", study_file(grown))
    assert retrain(study_file(grown))["outcome"] == "skipped"
    code = staleness.code_version
    monkeypatch.setattr(staleness, "code_version", lambda stage: code(stage) | {"libraries": {"torch": "newer"}})
    upgraded = retrain(study_file(grown))
    assert (upgraded["outcome"], len(trained), store.current()) == ("held", 4, first)
    assert "ends the rollback" in retrain(study_file(shop(700).iloc[:-1]))["reason"]

    assert first in ccn("rollback", store.location)
    assert "no earlier bundle" in ccn("rollback", store.location, fails=True)
    assert second["bundle"] in ccn("rollback", store.location, "--to", second["bundle"])
    assert all(event in ccn("history", store.location) for event in ("roll back", "held"))
    assert "Scored 699 rows" in ccn("score", store.location, tmp_path / "shop.csv", "-o", tmp_path / "s.csv")
    with pytest.raises(InputError, match="changed while this run was deciding"):
        store.promote(first, store.records("history")[0])


@on_the_server
def test_an_upgrade_does_not_end_a_rollback_in_a_store_of_format_1(study_file, tmp_path, store, ungated, unreported):
    study = study_file(shop(300))
    for name, table in {"first": "another", "second": storage.digest(tmp_path / "shop.csv")}.items():
        folder = shutil.copytree(OLD_BUNDLE, tmp_path / "store" / "bundles" / name)
        manifest = json.loads((folder / "manifest.json").read_text())
        del manifest["hash"]
        storage.write_json(folder / "manifest.json", seal(manifest | {"data_hash": table}))
        store.promote(name, store.head())
    store.roll_back()
    assert (retrain(study)["outcome"], store.current()) == ("held", "first")


def test_a_studys_inputs_have_the_hash_that_release_0_2_stored(tmp_path):
    """Were it to change, an upgrade would pass for new data, and end every rollback."""
    (tmp_path / "t.csv").write_text("id,arm,y,x\n1,a,2,3\n")
    keys = "table: t.csv, treatment: arm, outcome: y, id: id, ignore: z, reading: {decimal: .}, settings: {steps: 20}"
    (tmp_path / "study.yaml").write_text(f"{{{keys}}}")
    with promotion.attempt(read_study(tmp_path / "study.yaml")) as attempt:
        assert attempt.inputs == "86d7efd8795a54961c689ac5f631cff345a811ccddf28d574ffcbb85355f37ce"


@on_the_server
def test_a_bundle_that_the_study_no_longer_allows_has_no_standing(study_file, store, trained, ungated, unreported):
    table = shop(400)
    leaky = retrain(study_file(table))["bundle"]
    for _ in range(2):  # on every run, for as long as it is current
        with pytest.raises(InputError, match=r'still in use, though it uses "region".* not calibrated'):
            retrain(study_file(uncalibrated(table), ignore=["region"]))
    honest = retrain(study_file(table, ignore=["region"]))
    assert ("no rival" in honest["reason"], store.current()) == (True, honest["bundle"])

    store.roll_back()
    with pytest.raises(InputError, match=r"still in use.* a rollback is in force"):
        retrain(study_file(table, ignore=["region"]))
    assert store.current() == leaky
    renamed = retrain(study_file(table.rename(columns={"id": "customer"}), id="customer"))
    assert (renamed["outcome"], len(trained)) == ("promoted", 4)


@pytest.mark.parametrize(
    ("change", "roles", "objection"),
    [
        (lambda table: table.assign(extra=table["age"] % 7).rename(columns=str.upper), {}, None),
        (lambda table: table.assign(arm=table["arm"].mask(table.index % 3 == 0, "call")), {}, None),
        (lambda table: table.replace({"arm": {"E-Mail": "call"}}), {}, 'decide on "E-Mail"'),
        (lambda table: table.rename(columns={"age": "years"}), {}, 'uses "age"'),
        (lambda table: table, {"covariates": ["age", "income", "joined", "member"]}, 'uses "region"'),
        (lambda table: table.rename(columns={"spend": "visits"}), {"outcome": "visits"}, 'outcome is "spend"'),
        (lambda table: table, {"reference": "E-Mail"}, "reference arm"),
        (lambda table: table.assign(age=np.where(table["age"] > 45, "old", "young")), {}, "cannot read"),
    ],
)
def test_what_a_study_allows(shop_bundle, change, roles, objection):
    sample = make_sample(change(shop()), Roles(**{"treatment": "arm", "outcome": "spend", "id": "id"} | roles))
    found = promotion._objection(load(shop_bundle), sample)
    assert objection in found if objection else found is None


@on_the_server
def test_a_retraining_resumes_after_a_crash_at_any_step(study_file, store, trained, ungated, unreported, monkeypatch):
    study = study_file(shop(300))
    for moment, promoted in (("/bundles/", False), ("/history/", False), ("/attempts/", True)):
        with monkeypatch.context() as crashing:
            for name in ("replace", "link"):

                def crash(origin, target, real=getattr(os, name), moment=moment):  # noqa: B008
                    if moment in str(target):
                        raise PermissionError(13, "Crashed")
                    real(origin, target)

                crashing.setattr(os, name, crash)
            with pytest.raises(PermissionError, match="Crashed"):
                retrain(study)
        assert (store.head() is not None) == promoted
    assert [retrain(study)["bundle"]] == [entry["bundle"] for entry in store.records("history")]
    assert len(trained) == 1


@pytest.mark.parametrize("recorded", [True, False])
@on_the_server
def test_a_policy_that_was_always_followed_cannot_be_retrained_on(study_file, ungated, recorded):
    table = shop(1000)
    table["arm"] = np.where(table["age"] + 15 * table["member"] > 50, "E-Mail", "control")
    keys = {"settings": {"steps": 20, "members": 2}} | ({"propensity": "probability"} if recorded else {})
    with pytest.raises(InputError, match="Retraining needs overlap"):
        retrain(study_file(table.assign(probability=1.0), **keys))


@on_the_server
def test_everything_works_on_s3(study_file, tmp_path, monkeypatch, ccn):
    without_data_docs(monkeypatch)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    people = shop(40, start=1000)
    study = "s3://shop/study.yaml"
    with object_store(monkeypatch) as s3:
        s3.mkdir("shop")
        s3.put_file(str(study_file(shop(300))), "shop/study.yaml")
        s3.put_file(str(tmp_path / "shop.csv"), "shop/shop.csv")
        s3.pipe({"shop/inbox/a.csv": people.to_csv(index=False).encode(), "shop/inbox/bad.csv": b"x\n1\n"})
        assert retrain(study)["outcome"] == "promoted"
        assert "rejected folder: 1 of 2 files" in ccn("inbox", study, fails=True)
        assert ccn("inbox", study) == "No new files.\n"
        store = Store("s3://shop/store")
        assert store.current() in ccn("review", study, "--outcomes", "s3://shop/inbox/a.csv")
        assert not store.add({}, "history", "00000001.json")
        assert json.loads(s3.cat("shop/store/history/00000001.json"))["action"] == "promote"
        ccn("score", store.path("bundles", store.current()), "s3://shop/inbox/a.csv", "-o", "s3://shop/out.parquet")
        assert pd.read_parquet("shop/out.parquet", filesystem=s3)["id"].tolist() == people["id"].tolist()
    assert open_to_others(tmp_path / "cache") == []
