"""The stages of `make paper`, at the least size."""

import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def test_dvc_plans_every_run_before_the_report(tmp_path):
    shutil.copytree(
        ROOT / "paper", tmp_path / "paper", ignore=shutil.ignore_patterns("outputs", "cache", "tmp", "*.lock")
    )
    command = [sys.executable, "-m", "dvc", "dag", "--dot", "report@quick"]
    graph = subprocess.run(command, cwd=tmp_path / "paper", capture_output=True, text=True, check=True).stdout
    before = {line.split('"')[1] for line in graph.splitlines() if '-> "report@quick"' in line}
    methods = product(("ihdp", "edu"), ("monotone", "paper"), ("ccn", "fccn", "no-wass", "no-assign"))
    assert before == {"curve@quick-monotone", "curve@quick-paper", *("fit@quick-" + "-".join(each) for each in methods)}


def test_the_report_has_each_runs_figures_beside_the_published_ones(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.paper import report, runs

    size = {"repetitions": 1, "steps": 5}
    sizes = {"ihdp": size, "edu": size, "curve": size | {"rows": [150]}}
    form = runs.Form(tmp_path, {"ihdp": None, "edu": None}, sizes)
    monkeypatch.setattr(runs, "in_processes", lambda jobs: enumerate(job() for job in jobs))
    for benchmark, architecture in (("ihdp", "paper"), ("edu", "monotone")):
        runs.draw(form, benchmark)
        runs.fit_all(form, benchmark, architecture, "fccn")
        for names in set(product(report.ARCHITECTURES, runs.METHODS)) - {(architecture, "fccn")}:
            shutil.copytree(form.run(benchmark, architecture, "fccn"), form.run(benchmark, *names))
    runs.curve(form, "monotone")
    shutil.copy(tmp_path / "runs/curve-monotone.csv", tmp_path / "runs/curve-paper.csv")
    report.write(form)

    text = (tmp_path / "report/README.md").read_text("utf-8")
    ll = report.read_json(form.run("edu", "monotone", "fccn") / "metrics.json")["model"]["ll"]["mean"]
    assert f"| {ll:.3f} |" in text.partition("## EDU")[2]
    assert "| published: FCCN |  | -1.62 ± 0.02 |" in text
    assert "on stand-in data" in text
    assert (pd.read_csv(tmp_path / "runs/curve-monotone.csv")["ll"] < ll).all()
    assert len(list((tmp_path / "report").glob("*.png"))) == text.count("![") == 13
