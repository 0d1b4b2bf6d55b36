"""What a new user meets: the wheel, and the tutorials."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# An editable install would supply whatever the wheel lacks.
ONLY_THE_WHEEL = """
import runpy, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
runpy.run_module("ccn_tasks", run_name="__main__")
"""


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
