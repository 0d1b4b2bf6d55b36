"""The DVC side of the stages: reading `params.yaml`, and having DVC reproduce the prepared data for a flow."""

import os
import stat
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ccn_tasks import storage
from ccn_tasks.errors import InputError, listing, private, quote
from ccn_tasks.pipeline import stages, staleness
from ccn_tasks.pipeline.prepared import Prepared, write_raw
from ccn_tasks.pipeline.stages import Plan
from ccn_tasks.settings import Settings

BASIS = "basis"


def run_stage(stage: str, name: str) -> None:
    """One stage of dvc.yaml, for the data set `name` of params.yaml. Paths here mirror the ones there."""
    params = _read(Path("params.yaml"))
    if name not in params["datasets"]:
        raise InputError(f"params.yaml has no data set {quote(name)}. It has {listing(params['datasets'])}.")
    entry = params["datasets"][name]
    plan = _plan(entry, dict(params["train"]))
    folder = Path("outputs", name)
    data, models = Prepared(folder / "prepared"), folder / "models"
    match stage:
        case "basis":
            table = storage.local_path(entry["table"])
            if table and not table.stat().st_mode & stat.S_IROTH:  # DVC makes its copies readable by all
                for kept in (folder, Path(".dvc", "cache")):
                    stages.guard(kept, table)
            for each in staleness.STAGES:
                storage.write_json(folder / BASIS / f"{each}.json", staleness.basis(each, plan))
        case "validate":
            stages.validate(plan, folder / "validation")
            storage.write_json(folder / "validated.json", {"table": entry["table"], "passed": True})
        case "prepare":
            stages.prepare(replace(plan, repetitions=entry.get("repetitions", 10)), data.folder, folder / "validation")
        case "train":
            stages.check(plan, data)
            stages.train(data, plan.repetitions, plan.settings, models)
        case "evaluate":
            stages.evaluate(plan, data, models, folder)
        case "export":
            metrics = storage.read_json(folder / "metrics.json")
            stages.export(plan, data, models, metrics, folder / "bundle", {"dvc": hashes(Path(), name)})
        case "score":
            stages.score(plan, data, folder)


def _plan(entry: dict[str, Any], settings: dict[str, Any]) -> Plan:
    """The settings are those of params.yaml, except where the study file changes one from its default."""
    plan = Plan.of(
        entry["source"],
        table=entry["table"],
        repetitions=settings.pop("repetitions"),
        first_seed=entry.get("first_seed", 0),
    )
    defaults = asdict(Settings())
    own = {key: value for key, value in asdict(plan.settings).items() if value != defaults[key]}
    return replace(plan, settings=Settings.from_mapping(settings | own))


def find(plan: Plan) -> tuple[Path, str] | None:
    """The DVC project that the working folder is in, and its name for this plan's data, if it has one."""
    root = next((folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / ".dvc").is_dir()), None)
    # DVC needs the git repository, which a downloaded archive of the project lacks.
    if root is None or not all((root / name).exists() for name in (".git", "dvc.yaml", "params.yaml")):
        return None
    datasets = _read(root / "params.yaml").get("datasets")
    if not isinstance(datasets, dict) or "prepare" not in _read(root / "dvc.yaml").get("stages", {}):
        return None
    for name, entry in datasets.items():
        if not isinstance(entry, dict) or not {"source", "table"} <= set(entry):
            continue
        table = plan.study.table if plan.study else plan.table
        same_table = table is None or Path(table).resolve() == (root / entry["table"]).resolve()
        same_source = (
            (root / entry["source"]).resolve() == Path(plan.source).resolve()
            if plan.study
            else entry["source"] == plan.source
        )
        if same_source and same_table and plan.first_seed in (0, entry.get("first_seed")):
            return root, name
    return None


def versioned(plan: Plan) -> Plan:
    """The plan, with the raw table that DVC tracks for it."""
    if plan.study or not (found := find(plan)):
        return plan
    root, name = found
    if not (root / "data").exists():
        write_raw(root / "data")
    return replace(plan, table=str(root / _read(root / "params.yaml")["datasets"][name]["table"]))


def reproduce(root: Path, name: str) -> Prepared:
    if not (root / "data").exists():
        write_raw(root / "data")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    command = [sys.executable, "-m", "dvc", "repro", "--", f"prepare@{name}"]
    done = subprocess.run(command, cwd=root, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"dvc repro prepare@{name} failed: {private(done.stderr.strip()[-2000:])}")
    return Prepared(root / "outputs" / name / "prepared")


def hashes(root: Path, name: str) -> dict[str, str] | None:
    """DVC's hashes of the prepared data and of what it came from, by path."""
    stage = _read(root / "dvc.lock")["stages"].get(f"prepare@{name}") if (root / "dvc.lock").exists() else None
    if not stage:
        return None
    data = (item for item in stage["deps"] + stage["outs"] if Path(item["path"]).parent.name != BASIS)
    return {item["path"]: item["md5"] for item in data if "md5" in item}


def _read(path: Path) -> dict[str, Any]:
    from dvc.utils.serialize import load_yaml  # YAML 1.2, as DVC reads it: 1e-4 is a number

    return dict(load_yaml(path))


if __name__ == "__main__":
    try:
        run_stage("basis", sys.argv[1])
    except InputError as error:
        sys.exit(f"Error: {error}")
