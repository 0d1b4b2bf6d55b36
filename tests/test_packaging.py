"""What a new user meets: the wheel, the light install, and the tutorials."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import grimp
import pytest
from databases import Database
from packaging.requirements import Requirement
from studies import shop

from ccn_tasks.operations.store import Store
from ccn_tasks.study import read_study

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
# An editable install would supply whatever the wheel lacks.
ONLY_THE_WHEEL = """
import runpy, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
runpy.run_module("ccn_tasks", run_name="__main__")
"""
LIGHT = [line for line in (ROOT / "requirements-scoring.txt").read_text().splitlines() if not line.startswith("#")]
SCORE_EVERY_WAY = """
import importlib.util, pathlib, sys
from ccn_tasks import load, read_table
from ccn_tasks.cli import main
assert not any(map(importlib.util.find_spec, ["torch", "prefect", "dvc", "great_expectations", "sklearn"]))
bundle = sys.argv[1]
options = ["--interval", "--quantile=0.1", "--reasons=2", "--explore=0.1", "--budget=500", "--utility=cvar(y, 0.2)"]
assert main(["score", bundle, pathlib.Path("c.parquet").absolute().as_uri(), *options, "-o", "s.parquet"]) == 0
for cohort in ("c.csv", "c.xlsx", "c.dta"):
    assert main(["score", bundle, cohort, "-o", "s.csv"]) == 0
assert main(["compile", bundle, "-o", "decision.onnx"]) == 0
assert load(bundle).predict(read_table("c.csv"))["control"].sample(2).shape == (2, 5)
assert main(["score", "store", "sqlite:///c.db", "--query=SELECT * FROM c", "-o", "sqlite:///c.db", "--into=s"]) == 0
pathlib.Path("study.yaml").write_text(pathlib.Path("study.yaml").read_text() + "eligible: age > 50")
assert main(["score", "store", "c.csv", "-o", "s.csv"]) == 1  # and so never under a policy that is out of date
"""


@pytest.fixture(scope="module")
def light_files():
    """What the light install puts in site-packages, by name."""
    found = {}
    seen = set()
    waiting = list(map(Requirement, LIGHT))
    while waiting:
        wanted = waiting.pop()
        if wanted.name not in seen and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            seen.add(wanted.name)
            installed = metadata.distribution(wanted.name)
            waiting += map(Requirement, installed.requires or [])
            found |= {top: installed.locate_file(top) for top in {file.parts[0] for file in installed.files} - {".."}}
    return found


def test_the_light_install_has_whatever_scoring_may_import(light_files):
    assert set(LIGHT) < set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    graph = grimp.build_graph(
        "ccn_tasks", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    # A store reads its study file only after an edit. `SCORE_EVERY_WAY` has what the light install does then.
    graph.remove_import(importer="ccn_tasks.operations.store", imported="ccn_tasks.study")
    for module in ("assembling", "new_rows", "report.names"):  # a bundle's `evaluate` needs the full package
        graph.remove_import(importer="ccn_tasks.bundle.scorer", imported=f"ccn_tasks.evaluation.{module}")
    starts = ("cohorts.scoring", "commands.console", "operations.store")
    reached = {name.split(".")[0] for start in starts for name in graph.find_upstream_modules(f"ccn_tasks.{start}")}
    on_demand = {"matplotlib", "mlflow"}  # for `plot` and `to_mlflow`
    on_demand |= {"lightgbm", "threadpoolctl"}  # for `score` on censored times
    assert reached - sys.stdlib_module_names - set(light_files) == {"ccn_tasks", *on_demand}


def test_the_light_install_scores(light_files, shop_bundle, study_file, tmp_path):
    (site := tmp_path / "site").mkdir()
    for name, path in (light_files | {"ccn_tasks": ROOT / "ccn_tasks"}).items():
        (site / name).symlink_to(path)
    cohort = shop(2000).drop(columns=["arm", "spend"])
    cohort.to_parquet(tmp_path / "c.parquet")
    cohort[:5].to_csv(tmp_path / "c.csv", index=False)
    cohort[:5].to_excel(tmp_path / "c.xlsx", index=False)
    cohort[:5].to_stata(tmp_path / "c.dta", write_index=False)
    Database(f"sqlite:///{tmp_path}/c.db").put("c", cohort[:5])
    store = Store(tmp_path / "store")
    shutil.copytree(shop_bundle, store.path("bundles", "first"))
    store.promote("first", None)
    store.keep_policy(read_study(study_file()))
    command = [sys.executable, "-S", "-c", SCORE_EVERY_WAY, shop_bundle]  # -S leaves out the real site-packages
    subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(site)}, check=True)


@pytest.mark.xdist_group("prefect")
def test_the_wheel_adds_one_package_and_runs_from_an_empty_folder(tmp_path, prefect_server):
    source = tmp_path / "source"
    for name in ("ccn_tasks", "flows", "expectations"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    sources = [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == {
            path if path.startswith("ccn_tasks/") else f"ccn_tasks/{path}" for path in sources
        }
        wheel.extractall(tmp_path / "site")
    (empty := tmp_path / "empty").mkdir()
    command = [sys.executable, "-c", ONLY_THE_WHEEL, "run", "ihdp", "--repetitions=1", "--steps=20", "--members=2"]
    subprocess.run(command, cwd=empty, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert (empty / "runs" / "ihdp" / "bundle" / "g1.onnx").exists()


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("tutorial.md", ["scores.csv", "evaluation/report.html"]),
        ("tutorial-campaign.md", ["scores.csv", "by-rule.csv"]),
        ("tutorial-patient.md", ["patient.png", "decision.onnx"]),
        ("tutorial-offer.md", ["scores.csv", "evaluation/report.html"]),
        ("tutorial-price.md", ["scores.csv", "person.png"]),
        ("tutorial-roll-out.md", ["evaluation/report.html", "event-study.png"]),
    ],
)
def test_a_tutorial_runs(page, made, tmp_path, monkeypatch, ccn):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {}
    for kind, block in re.findall("```(python|sh)\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL):
        if kind == "python":
            exec(block.replace("FCCN(", "FCCN(steps=30, members=2, "), names)
            continue
        _, command, *arguments = shlex.split(block.replace("\\\n", ""))
        ccn(command, *arguments, *(["--steps=30", "--members=2"] if command == "fit" else []))
    assert all((tmp_path / name).stat().st_size for name in made)
