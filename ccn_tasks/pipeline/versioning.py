"""The DVC side of the stages: reading `params.yaml`, and having DVC reproduce the prepared data for a flow."""

import os
import stat
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from ccn_tasks import storage
from ccn_tasks.data.files.sql import snapshots
from ccn_tasks.data.files.sql.locations import Query
from ccn_tasks.datasets.raw_tables import write_raw
from ccn_tasks.errors import InputError, listing, private, quote
from ccn_tasks.pipeline.plans import BenchmarkPlan, Plan, make_plan
from ccn_tasks.pipeline.prepared import DEFAULT_DRAWS, open_prepared
from ccn_tasks.pipeline.stages import STAGES
from ccn_tasks.settings import Settings


class Dataset(NamedTuple):
    """An entry under `datasets` in the params.yaml of the DVC project at `root`."""

    root: Path
    name: str

    @property
    def outputs(self) -> Path:
        """The folder that holds this data set's pipeline outputs."""
        return self.root / "outputs" / self.name

    def table(self) -> Path:
        """Return the path of the raw table. If the project has no `data/`, first write the built-in tables there."""
        if not (self.root / "data").exists():
            write_raw(self.root / "data")
        return self.root / _read_yaml(self.root / "params.yaml")["datasets"][self.name]["table"]

    def prepare(self) -> Path:
        """Have DVC bring the prepared table up to date, and return its folder."""
        self.table()
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        command = [sys.executable, "-m", "dvc", "repro", "--", f"prepare@{self.name}"]
        done = subprocess.run(command, cwd=self.root, env=os.environ | {"PATH": path}, capture_output=True, text=True)
        if done.returncode:
            raise InputError(f"dvc repro prepare@{self.name} failed: {private(done.stderr.strip()[-2000:])}")
        return self.outputs / "prepared"

    def hashes(self) -> dict[str, str] | None:
        """Return dvc.lock's MD5 hashes of the prepared data and its input data, by path, or None if it has none."""
        lock = self.root / "dvc.lock"
        stage = _read_yaml(lock)["stages"].get(f"prepare@{self.name}") if lock.exists() else None
        if not stage:
            return None
        entries = [entry for entry in stage["deps"] + stage["outs"] if "md5" in entry]
        # Code is left out, or an edit that changes no prepared byte would still change the bundle.
        not_data = ("ccn_tasks/", "expectations", f"outputs/{self.name}/options/")
        return {entry["path"]: entry["md5"] for entry in entries if not entry["path"].startswith(not_data)}


def find_dataset(plan: Plan) -> Dataset | None:
    """Return the data set that matches this plan in the DVC project around the working folder, or None."""
    root = next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / ".dvc").is_dir()), None)
    # DVC needs the git repository, which a downloaded archive of the project lacks.
    if root is None or not all((root / name).exists() for name in (".git", "dvc.yaml", "params.yaml")):
        return None
    datasets = _read_yaml(root / "params.yaml").get("datasets")
    if not isinstance(datasets, dict) or "prepare" not in _read_yaml(root / "dvc.yaml").get("stages", {}):
        return None
    return next((Dataset(root, name) for name, entry in datasets.items() if _matches(plan, entry, root)), None)


def with_tracked_table(plan: Plan) -> Plan:
    """Return the plan, with its `table` set to the matching DVC data set's raw table if it names no table."""
    dataset = None if plan.table else find_dataset(plan)
    return replace(plan, table=str(dataset.table())) if dataset else plan


def run_stage(stage: str, name: str) -> None:
    """Run one stage of dvc.yaml for the data set `name` in params.yaml. The paths here must match dvc.yaml's."""
    params = _read_yaml(Path("params.yaml"))
    if name not in params["datasets"]:
        raise InputError(f"params.yaml has no data set {quote(name)}. It has {listing(params['datasets'])}.")
    entry = params["datasets"][name]
    dataset = Dataset(Path(), name)
    folder = dataset.outputs
    if stage == "snapshot":
        _take_snapshot(entry, folder)
        return
    plan = _plan(entry, dict(params["train"]))
    prepared = folder / "prepared"
    models = folder / "models"
    _keep_private(folder, entry["table"])
    match stage:  # a stage is a process of its own, which should not wait for the others' imports
        case "options":
            _write_options(plan, folder)
        case "validate":
            from ccn_tasks.pipeline.stages.validate import validate

            validate(plan, folder / "validation")
            storage.write_json(folder / "validated.json", {"table": entry["table"], "passed": True})
        case "prepare":
            from ccn_tasks.pipeline.stages.prepare import prepare

            prepare(replace(plan, repetitions=entry.get("repetitions", DEFAULT_DRAWS)), prepared, folder / "validation")
        case "train":
            from ccn_tasks.pipeline.stages.evaluate import check
            from ccn_tasks.pipeline.stages.train import train

            data = open_prepared(prepared)
            check(plan, data)
            train(data, plan.repetitions, plan.settings, models)
        case "evaluate":
            from ccn_tasks.pipeline.stages.evaluate import evaluate

            evaluate(plan, open_prepared(prepared), models, folder)
        case "export":
            from ccn_tasks.pipeline.stages.export import export

            data = open_prepared(prepared)
            metrics = storage.read_json(folder / "metrics.json")
            facts = {"dvc": dataset.hashes()}
            export(
                data,
                models,
                metrics,
                folder / "bundle",
                facts=facts,
                suite=plan.suite(),
                policy=plan.policy(),
                source=plan.table,
            )
        case "score":
            from ccn_tasks.pipeline.stages.score import score

            score(plan, open_prepared(prepared), folder)


def _take_snapshot(entry: dict[str, Any], folder: Path) -> None:
    """Save the rows of a study's query as the table that the other stages read."""
    query = make_plan(entry["source"]).table
    path = folder / "snapshot.parquet"
    if not isinstance(query, Query):
        raise InputError(
            f"The stage snapshot needs a study whose table is a query, but that of {quote(entry['source'])} is not."
        )
    if Path(entry["table"]) != path:
        raise InputError(f"In params.yaml, the table of {quote(folder.name)} must be its snapshot, {quote(path)}.")
    snapshots.saved(query, path)
    _keep_private(folder, entry["table"])


def _plan(entry: dict[str, Any], settings: dict[str, Any]) -> Plan:
    """Return the plan for a params.yaml data set. The study file's non-default settings override `settings`."""
    plan = make_plan(
        entry["source"],
        table=entry["table"],
        repetitions=settings.pop("repetitions"),
        first_seed=entry.get("first_seed", 0),
    )
    defaults = asdict(Settings())
    changed = {key: value for key, value in asdict(plan.settings).items() if value != defaults[key]}
    return replace(plan, settings=Settings.from_mapping(settings | changed))


def _write_options(plan: Plan, folder: Path) -> None:
    """Write each stage's options and library versions, and links to the study's files, where DVC tracks them."""
    from ccn_tasks.pipeline.staleness import code_version

    # Of the study's keys, the export reads only the policy.
    own_options = {"train": asdict(plan.settings), "export": plan.policy() or {}}
    for stage in STAGES:
        options = own_options.get(stage, plan.data_options())
        content = {"options": options, "libraries": code_version(stage)["libraries"]}
        storage.write_json(folder / "options" / f"{stage}.json", content)
    links = folder / "links"
    links.mkdir(exist_ok=True)
    for name, location in plan.files().items():
        link = links / name
        link.unlink(missing_ok=True)
        if target := location and storage.local_path(location):
            link.symlink_to(os.path.relpath(target, links.resolve()))
        elif isinstance(location, Query):
            link.write_text(storage.fingerprint(location, location.sql))
        else:
            link.write_text(storage.fingerprint(location))  # a URL may hold a password


def _keep_private(folder: Path, table: str) -> None:
    """If the table is not world-readable, restrict the output and DVC cache folders, as DVC's copies are readable."""
    path = storage.local_path(table)
    if path and path.exists() and not path.stat().st_mode & stat.S_IROTH:
        storage.make_folder(folder, source=path)
        storage.make_folder(Path(".dvc", "cache"), source=path)


def _matches(plan: Plan, entry: Any, root: Path) -> bool:
    if not isinstance(entry, dict) or not {"source", "table"} <= set(entry):
        return False
    if plan.table and Path(plan.table).resolve() != (root / entry["table"]).resolve():
        return False
    if isinstance(plan, BenchmarkPlan):
        return plan.source == entry["source"] and plan.first_seed in (0, entry.get("first_seed"))
    return Path(plan.source).resolve() == (root / entry["source"]).resolve()


def _read_yaml(path: Path) -> dict[str, Any]:
    from dvc.utils.serialize import load_yaml  # YAML 1.2, as DVC reads it: 1e-4 is a number

    return dict(load_yaml(path))
