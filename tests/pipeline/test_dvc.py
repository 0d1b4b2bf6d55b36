"""The DVC pipeline, in fresh projects. DVC is real, but runs its commands in this process, to save their start-up.

Each project has one data set, since DVC parses all of dvc.lock for each stage that it runs.
"""

import json
import shlex
import shutil
import stat
import subprocess
import sys
from collections import defaultdict
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from importlib.metadata import packages_distributions
from pathlib import Path

import pandas as pd
import pytest
import yaml
from processes import open_to_others, ungate, without_data_docs
from studies import shop

from ccn_tasks import load
from ccn_tasks.cli import main
from ccn_tasks.pipeline import staleness
from ccn_tasks.pipeline.stages import STAGES

ROOT = Path(__file__).parents[2]
OURS = (str(ROOT / "ccn_tasks"), str(ROOT / "expectations"))
pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("dvc"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:dvc"),
]


class Project:
    """A clone with one data set, and its raw tables written."""

    def __init__(self, folder, name, entry):
        self.folder = folder
        self.ran = []
        self.used = defaultdict(set)  # by stage: our files that it ran or read, and the modules that those called
        (folder / ".dvc").mkdir()
        for file in (".dvc/config", ".dvc/.gitignore", ".dvcignore", ".gitignore", "data.dvc", "dvc.yaml"):
            shutil.copy(ROOT / file, folder / file)
        shutil.copy(ROOT / "pyproject.toml", folder)
        for code in ("ccn_tasks", "expectations"):  # for DVC to hash. The code that runs is the installed one
            shutil.copytree(ROOT / code, folder / code, ignore=shutil.ignore_patterns("__pycache__"))
        params = yaml.safe_load((ROOT / "params.yaml").read_text())
        params["train"] |= {"repetitions": 1, "steps": 20, "members": 2}
        params["datasets"] = {name: params["datasets"].get(name, {}) | entry}
        (folder / "params.yaml").write_text(yaml.safe_dump(params))
        lock = yaml.safe_load((ROOT / "dvc.lock").read_text())
        lock["stages"] = {stage: record for stage, record in lock["stages"].items() if stage.endswith(f"@{name}")}
        (folder / "dvc.lock").write_text(yaml.safe_dump(lock))
        for command in ("init", "config user.name test", "config user.email test@example.com", "add .", "commit -m Go"):
            subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
        with self.entered():
            assert main(["data"]) == 0

    @contextmanager
    def entered(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder)
            patch.setattr("dvc.stage.run._run", self.command)
            patch.setenv("LOKY_MAX_CPU_COUNT", "1")
            yield patch

    def dvc(self, *arguments):
        """The stages that the command ran, apart from `options`."""
        from dvc.cli import main as dvc

        self.ran = []
        assert dvc([*arguments, "--quiet"]) == 0  # its log holds on to whichever stream it met first
        return self.ran

    def command(self, _shell, line, **_options):
        _, *arguments = shlex.split(line)
        if arguments[1] != "options":
            self.ran.append("@".join(arguments[1:]))
        assert main(arguments) == 0

    def stale(self):
        """The stages that `dvc status` lists."""
        from dvc.repo import Repo

        with Repo() as repo:
            return set(repo.status())

    def watch(self, stage, patch):
        module = import_module(f"ccn_tasks.pipeline.stages.{stage}")
        function = getattr(module, stage)
        used = self.used[stage]

        def note(frame, _event, _argument):
            if (file := frame.f_code.co_filename).startswith(OURS):
                used.add(Path(file))
            elif frame.f_back and frame.f_back.f_code.co_filename.startswith(OURS):
                used.add(frame.f_globals.get("__name__", ""))
                if frame.f_code.co_name.startswith(("read_", "open")) and isinstance(frame.f_locals.get("self"), Path):
                    used.add(frame.f_locals["self"])

        @wraps(function)
        def run(*arguments, **options):
            sys.settrace(note)
            try:
                return function(*arguments, **options)
            finally:
                sys.settrace(None)

        patch.setattr(module, stage, run)


@pytest.fixture(scope="module")
def reproduced_study(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("study"), "shop", {"source": "shop.yaml", "table": "shop.csv"})
    with project.entered() as patch:
        Path("data.dvc").unlink()  # which only the benchmarks use
        Path("shop.yaml").write_text("{table: shop.csv, treatment: arm, outcome: spend, id: id, cohort: new.csv}")
        shop(200).to_csv("shop.csv", index=False)
        Path("shop.csv").chmod(0o600)
        shop(30, seed=1).to_csv("new.csv", index=False)
        for stage in STAGES:
            project.watch(stage, patch)
        assert len(project.dvc("repro")) == 6
    return project


@pytest.fixture(scope="module")
def reproduced_ihdp(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ihdp"), "ihdp", {"repetitions": 1})
    with project.entered() as patch:
        without_data_docs(patch)
        assert len(project.dvc("repro")) == 6
    return project


@pytest.fixture
def study(reproduced_study):
    with reproduced_study.entered() as patch:
        without_data_docs(patch)
        yield reproduced_study


@pytest.fixture
def ihdp(reproduced_ihdp):
    with reproduced_ihdp.entered() as patch:
        without_data_docs(patch)
        yield reproduced_ihdp


@pytest.mark.parametrize("stage", STAGES)
def test_no_file_that_a_stage_uses_is_left_out_of_its_dependencies(study, stage):
    used = {each for each in study.used[stage] if isinstance(each, Path) and str(each).startswith(OURS)}
    assert len(used) > 5
    assert stage != "validate" or ROOT / "expectations" / "study_raw.json" in used  # reading is seen, as running is
    assert used <= set(staleness.dependencies(stage).files.values())


def test_no_library_that_a_fit_calls_is_left_out_of_its_dependencies(study):
    known = packages_distributions()
    called = {each.partition(".")[0] for each in study.used["train"] if isinstance(each, str)}
    libraries = {name for module in called - {"ccn_tasks", "typing_extensions"} for name in known.get(module, ())}
    assert "torch" in libraries
    assert libraries <= set(staleness.code_version("train")["libraries"])


def test_results_are_shown(tmp_path):
    project = Project(tmp_path, "edu", {"repetitions": 1})
    with project.entered() as patch:
        without_data_docs(patch)
        assert len(project.dvc("repro")) == 6
        assert project.stale() == set()
        assert Path("data.dvc").read_text() == (ROOT / "data.dvc").read_text()
        assert json.loads(Path("outputs/edu/metrics.json").read_text())["data"] == "stand-in"
        project.dvc("plots", "show")
        assert "cdfs.png" in Path("dvc_plots/index.html").read_text()


def test_a_querys_snapshot_reruns_the_stages_only_when_its_rows_change(tmp_path, sqlite):
    sqlite.put("trial", shop(200))
    (folder := tmp_path / "project").mkdir()
    project = Project(folder, "shop", {"source": "shop.yaml", "table": "outputs/shop/snapshot.parquet"})
    with project.entered() as patch:
        ungate(patch)
        study = {
            "table": sqlite.url,
            "query": "SELECT * FROM trial",
            "treatment": "arm",
            "outcome": "spend",
            "id": "id",
        }
        Path("shop.yaml").write_text(yaml.safe_dump(study))
        Path("dvc.yaml").write_text(Path("dvc.yaml").read_text().replace("foreach: []", "foreach: [shop]"))
        assert project.dvc("repro", "validate@shop") == ["snapshot@shop", "validate@shop"]
        assert project.dvc("repro", "validate@shop") == ["snapshot@shop"]
        sqlite.run("UPDATE trial SET age = 99 WHERE id = '00007'")
        assert project.dvc("repro", "validate@shop") == ["snapshot@shop", "validate@shop"]
        assert open_to_others(Path("outputs")) == open_to_others(Path(".dvc/cache")) == []


def test_results_are_as_private_as_their_table(study):
    assert {stat.S_IMODE(Path(folder).stat().st_mode) for folder in ("outputs/shop", ".dvc/cache")} == {0o700}


def test_a_change_to_a_studys_files_reruns_what_reads_them_and_no_more(study):
    assert study.stale() == set()
    assert study.dvc("repro") == []

    for old, new, naming in (("new.csv", "next.csv", "shop.yaml"), ("shop.yaml", "study.yaml", "params.yaml")):
        Path(naming).write_text(Path(naming).read_text().replace(old, new))
        Path(old).rename(new)
    assert study.dvc("repro") == ["prepare@shop"]  # whose params have changed, and whose table has not

    shop(35, seed=2).to_csv("next.csv", index=False)
    assert study.stale() == {"score@shop"}
    assert study.dvc("repro", "score@shop") == ["score@shop"]
    assert len(pd.read_csv("outputs/shop/scores.csv")) == 35

    suite = Path("outputs/shop/bundle/expectations.json")
    edited = json.loads(suite.read_text())
    rule = {"type": "expect_column_values_to_be_between", "kwargs": {"column": "age", "max_value": 40}}
    edited["expectations"].append(rule | {"severity": "warning"})
    suite.write_text(json.dumps(edited))
    assert study.dvc("repro", "score@shop") == ["export@shop", "score@shop"]
    scores = pd.read_csv("outputs/shop/scores.csv")
    assert not scores["supported"][shop(35, seed=2)["age"] > 40].any()

    rules = {"name": "mine", "expectations": [rule | {"kwargs": {"column": "age", "min_value": 1}}]}
    Path("rules.json").write_text(json.dumps(rules))
    Path("study.yaml").write_text(Path("study.yaml").read_text().replace("}", ", expectations: rules.json}"))
    assert study.stale() == {"options@shop"}
    assert study.dvc("repro", "export@shop") == ["export@shop"]
    Path("rules.json").write_text(json.dumps(rules | {"expectations": []}))
    assert study.dvc("repro") == ["export@shop", "score@shop"]
    assert study.stale() == set()


def test_a_change_to_code_libraries_or_params_reruns_what_uses_them_and_no_more(ihdp, monkeypatch):
    reader = Path("ccn_tasks/data/files/workbooks.py")
    reader.write_text(reader.read_text() + "# edited\n")
    assert ihdp.dvc("repro", "train@ihdp") == ["validate@ihdp", "prepare@ihdp"]

    version = staleness.version
    with monkeypatch.context() as upgraded:
        upgraded.setattr(staleness, "version", lambda name: "newer" if name == "torch" else version(name))
        upgraded.setattr(staleness, "code_version", staleness.code_version.__wrapped__)
        ihdp.dvc("repro", "--force", "options")
        assert ihdp.dvc("repro", "train@ihdp") == ["train@ihdp"]

    assert ihdp.dvc("exp", "run", "-S", "train.seed=1", "score@ihdp") == [
        f"{stage}@ihdp" for stage in ("train", "evaluate", "export", "score")
    ]


def test_the_flows_tasks_share_the_data_that_dvc_prepares(ihdp):
    from ccn_tasks import tasks

    plan = tasks.plan_run.fn("ihdp", repetitions=1)
    prepared = tasks.prepare_table.fn(plan, "runs/flow")
    tasks.export_bundle.fn(plan, prepared, Path("outputs/ihdp/models"), {}, "runs/flow/bundle")
    (locked,) = yaml.safe_load(Path("dvc.lock").read_text())["stages"]["prepare@ihdp"]["outs"]
    assert prepared.samefile(locked["path"])
    assert not Path("runs/flow/prepared").exists()
    for bundle in ("runs/flow/bundle", "outputs/ihdp/bundle"):
        assert load(bundle).manifest["dvc"][locked["path"]] == locked["md5"]
