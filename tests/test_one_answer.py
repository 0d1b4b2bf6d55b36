"""For random policies and cohorts, every way of scoring gives the same decisions."""

import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import yaml

from ccn_tasks import FCCN, load
from ccn_tasks.bundle.scorer import COMPILE_FROM
from ccn_tasks.operations import inbox
from ccn_tasks.operations.store import Store
from ccn_tasks.study import read_study

UTILITIES = [
    "y",
    "y > 12",
    "min(y, 12)",
    "-exp(-y / 5)",
    "1e-9 * spend",
    "y + 1e6",
    'spend - 0.6 * (arm != "control") - 0.3 * (arm == "call")',
    "mean(y) - 0.5 * std(y)",
    "cvar(y, 0.2)",
    {"mail": "y - price", "call": 'y - where(market == "NA", 2, 0.2)'},
]
COSTS = [None, "price", {"mail": "0.5", "call": "0.02 * y"}, 'where(arm == "call", 3, 1)']
TESTS = [
    'status != "refused"',
    'market != "EU"',
    'market in ("APAC", "NA")',
    'region != "UK"',
    "joined > 2022-10-15",
    "missing(x) or x > -0.5",
    "prob(y < 19) < 0.2",
]


def people(rows, rng):
    table = pd.DataFrame({"x": rng.normal(size=rows), "region": rng.choice(["EU", "UK", "US"], rows)})
    return table.assign(id=[f"p{at}" for at in range(rows)])


def cohort(rows, rng):
    """With labels as people type them."""
    table = people(rows, rng)
    return table.assign(
        x=table["x"].mask(rng.random(rows) < 0.05),
        region=rng.choice(["EU", "UK", "US", " uK", "us.", "Mars", ""], rows),
        status=rng.choice(["active", "refused", "refused ", "reFused", "Refused.", "not refused", "", "N/a"], rows),
        market=rng.choice(["EU", "NA", "APAC"], rows),
        price=rng.uniform(0.1, 1, rows).round(2),
        joined=pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(0, 700, rows), unit="D"),
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    rng = np.random.default_rng(0)
    table = people(900, rng).assign(arm=rng.choice(["control", "mail", "call"], 900))
    effect = (table["arm"] == "mail") * (0.5 + table["x"]) + (table["arm"] == "call") * (table["region"] == "EU")
    table["spend"] = 20 + 2 * table["x"] + effect + rng.normal(size=900)
    folder = tmp_path_factory.mktemp("one-answer")
    table.to_csv(folder / "people.csv", index=False)
    FCCN(steps=40, members=2).fit(table, "arm", "spend", id="id").export(folder / "store" / "bundles" / "first")
    Store(folder / "store").promote("first", None)
    return folder


def from_graph(path, table):
    session = onnxruntime.InferenceSession(path)
    table = table.assign(joined=(table["joined"] - pd.Timestamp(0)).dt.days)
    inputs = {
        each.name: table[each.name].to_numpy(object if "string" in each.type else float)
        for each in session.get_inputs()
    }
    return pd.DataFrame(dict(zip(["decision", "supported"], session.run(["arm", "supported"], inputs), strict=True)))


@pytest.mark.parametrize("seed", range(len(UTILITIES)))
def test_python_the_command_a_graph_parts_and_the_inbox_decide_alike(trained, ccn, tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    table = cohort(COMPILE_FROM if seed % 2 else 300, rng)
    policy = {"utility": UTILITIES[seed], "cost": COSTS[rng.integers(len(COSTS))]}
    policy["eligible"] = {arm: rng.choice(TESTS, 2).tolist() for arm in ("mail", "call") if rng.random() < 0.8}
    policy["budget"] = len(table) / 20 if rng.random() < 0.5 else None
    roles = {"table": "people.csv", "treatment": "arm", "outcome": "spend", "id": "id"}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(roles | policy | {"operations": {"settle_seconds": 0}}))
    for folder in ("inbox", "parts"):
        (tmp_path / folder).mkdir()
    table.to_csv("inbox/cohort.csv", index=False)
    for at, rows in enumerate(np.array_split(np.arange(len(table)), 3)):
        table.iloc[rows].to_parquet(f"parts/{at}.parquet", index=False)

    study = read_study("study.yaml")
    inbox.score_arrival(study, *inbox.arrivals(study))
    assert "Following the stored policy" in ccn("score", "store", "inbox/cohort.csv", "-o", "scores.csv")
    ccn("score", "store", "parts", "-o", "scored")
    bundle = load("store")
    expected = bundle.decide(table)
    answers = {
        "inbox": pd.read_csv(next((tmp_path / "scores").iterdir())),
        "command": pd.read_csv("scores.csv"),
        "parts": pd.read_parquet("scored"),
    }
    cutoff = expected.attrs["totals"].get("cutoff")
    ccn("compile", "store", "-o", "graph.onnx", *([] if cutoff is None else ["--cutoff", cutoff]))
    one_by_one = {
        "graph": from_graph("graph.onnx", table),
        "a few": bundle.decide(table[:50].to_dict("records"), cutoff=cutoff),
        "one": bundle.decide(table.iloc[0], cutoff=cutoff),
    }

    columns = ["decision", "supported"]
    for way, scores in answers.items():
        assert scores[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist(), way
    # A budget shares out the steps that tie at its cutoff. People who come alone get none of those.
    is_tied = np.isclose(expected["priority"], cutoff, rtol=1e-4, atol=0) if cutoff else np.zeros(len(table), bool)
    for way, scores in one_by_one.items():
        rows = np.flatnonzero(~is_tied[: len(scores)])
        assert scores[columns].to_numpy()[rows].tolist() == expected[columns].to_numpy()[rows].tolist(), way
