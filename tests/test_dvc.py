"""The DVC pipeline, in a fresh copy of the repository."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from studies import shop

from ccn_tasks import load

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.xdist_group("prefect")


def test_repro_reruns_only_what_changed_and_the_flow_shares_its_data(tmp_path, monkeypatch, prefect_server, ccn):
    def run(*command):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def ran(*command):
        return re.findall(r"Running stage '(.+)'", run("dvc", *command))

    monkeypatch.chdir(tmp_path)
    for name in ("ccn_tasks", "expectations"):
        shutil.copytree(ROOT / name, name)
    Path(".dvc").mkdir()
    for name in (".dvc/config", ".dvc/.gitignore", ".dvcignore", ".gitignore", "data.dvc", "dvc.yaml", "dvc.lock"):
        shutil.copy(ROOT / name, name)
    params = yaml.safe_load((ROOT / "params.yaml").read_text())
    params["train"] |= {"repetitions": 1, "steps": 20, "members": 2}
    params["datasets"]["edu"]["repetitions"] = 1
    params["datasets"]["shop"] = {"source": "shop.yaml", "table": "shop.csv", "recipe": "shop.yaml"}
    Path("params.yaml").write_text(yaml.safe_dump(params))
    Path("shop.yaml").write_text("{table: shop.csv, treatment: arm, outcome: spend, id: id}")
    shop(300).to_csv("shop.csv", index=False)
    for command in (
        ["init"],
        ["config", "user.name", "test"],
        ["config", "user.email", "test@example.com"],
        ["add", "."],
        ["commit", "-m", "Start"],
    ):
        run("git", *command)

    run("ccn", "data")
    assert len(ran("repro")) == 18
    assert Path("data.dvc").read_text() == (ROOT / "data.dvc").read_text()
    assert ran("repro") == []
    assert ran("exp", "run", "-S", "train.steps=25", "score@ihdp") == [
        "train@ihdp",
        "evaluate@ihdp",
        "export@ihdp",
        "score@ihdp",
    ]
    assert (
        json.loads(run("dvc", "metrics", "show", "--json"))[""]["data"]["outputs/edu/metrics.json"]["data"]["data"]
        == "stand-in"
    )
    run("dvc", "plots", "show")
    assert "cdfs.png" in Path("dvc_plots/index.html").read_text()

    ccn("run", "ihdp", "--repetitions", 1, "--steps", 20, "-o", "runs/flow")
    (locked,) = yaml.safe_load(Path("dvc.lock").read_text())["stages"]["prepare@ihdp"]["outs"]
    assert not Path("runs/flow/prepared").exists()
    for bundle in ("runs/flow/bundle", "outputs/ihdp/bundle"):
        assert load(bundle).manifest["dvc"][locked["path"]] == locked["md5"]
