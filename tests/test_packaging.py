"""What a new user meets: the wheel, and the tutorial."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.xdist_group("prefect")
def test_the_wheel_adds_one_package_and_runs_from_an_empty_folder(tmp_path, prefect_server):
    for name in ("ccn_tasks", "flows", "expectations"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path / "source", check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"ccn_tasks"}
        assert {
            "ccn_tasks/flows/training.py",
            "ccn_tasks/expectations/ihdp_raw.json",
            "ccn_tasks/evaluation/report.html",
        } < set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    (empty := tmp_path / "empty").mkdir()
    command = [sys.executable, "-m", "ccn_tasks", "run", "ihdp", "--repetitions", "1", "--steps", "20"]
    subprocess.run(command, cwd=empty, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert (empty / "runs" / "ihdp" / "bundle" / "g1.onnx").exists()


def test_the_tutorial_runs(tmp_path):
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    python, shell = ("\n".join(re.findall(f"```{kind}\n(.*?)```", page, re.DOTALL)) for kind in ("python", "sh"))
    subprocess.run([sys.executable, "-c", python], cwd=tmp_path, check=True)
    subprocess.run(["sh", "-ec", shell], cwd=tmp_path, check=True)
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 445
    assert (tmp_path / "evaluation" / "report.html").exists()
