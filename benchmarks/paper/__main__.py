"""python -m benchmarks.paper STAGE FORM [NAME ...], in the folder that holds params.yaml."""

import sys
from pathlib import Path

import yaml

from benchmarks.paper import report, runs

STAGES = {"draw": runs.draw, "fit": runs.fit_all, "curve": runs.curve, "report": report.write}

if __name__ == "__main__":
    stage, form, *names = sys.argv[1:]
    params = yaml.safe_load(Path("params.yaml").read_text())
    STAGES[stage](runs.Form(Path("outputs", form), params["tables"], params["forms"][form]), *names)
