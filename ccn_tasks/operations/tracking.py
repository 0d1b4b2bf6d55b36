"""Keeping MLflow in step with a store: a run for each retraining, and a registered version of the current bundle.

The store is the record. Each call adds whatever MLflow lacks, so a retry or an outage loses and repeats nothing.
"""

import re
from dataclasses import asdict
from datetime import datetime
from typing import Any

from ccn_tasks import scratch, storage
from ccn_tasks.bundle import mlflow_model
from ccn_tasks.bundle.manifest import MANIFEST, read_manifest
from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.files.sql.locations import Database
from ccn_tasks.errors import SetupError
from ccn_tasks.operations.store import REPORTS, Store
from ccn_tasks.study import Study

ALIAS = "champion"
_ESTIMATES = ("policy_value", "advantage", "advantage_over_current_practice")
_NOT_REGISTERED = (
    "The bundle was not registered in MLflow, since a served model would give each call the study's whole budget. "
    f"The alias {ALIAS} has not moved. To register it, give the study a cutoff in place of its budget."
)
_LOGIN = re.compile(r"://[^/\s]*@")


def track(study: Study) -> dict[str, str] | None:
    """Bring the study's MLflow server up to date with its store. Return the current bundle's `model` and `version`.

    If the bundle could not be registered, `skipped` says why, in place of `version`. Return None if the study has no
    tracking server or no current bundle, or if another process is updating the server.
    """
    store = Store(study.operations.store)
    if not study.operations.tracking_uri or not (store.head() or store.records("attempts")):
        return None
    mlflow_model.require_mlflow()
    from mlflow.exceptions import MlflowException

    try:
        with store.lock("track") as acquired:
            return _Tracker(study, store).update() if acquired else None
    except MlflowException as error:
        reason = _LOGIN.sub("://", error.message)
        raise SetupError(
            f"The store is up to date, but MLflow is not, and the next run tries again: {reason}"
        ) from None


class _Tracker:
    """Updates a study's MLflow experiment and registered model, which share one name."""

    def __init__(self, study: Study, store: Store) -> None:
        from mlflow import MlflowClient

        self.study = study
        self.store = store
        self.name = study.operations.registered_model or _default_name(study)
        uri = str(study.operations.tracking_uri)
        self.has_server = not storage.is_database(uri) or uri.startswith("databricks")
        if not self.has_server:
            from ccn_tasks.data.files.sql.connections import resolved

            uri = resolved(Database(uri)).render_as_string(hide_password=False)
        self.client = MlflowClient(uri)
        self.experiment = self._experiment()

    def update(self) -> dict[str, str] | None:
        """Log each retraining that has no run, and register the current bundle."""
        for attempt in sorted(self.store.records("attempts"), key=lambda attempt: attempt["time"]):
            self.run_of(attempt["bundle"])
        return self.register_current() if self.store.head() else None

    def run_of(self, bundle: str) -> Any:
        """Return the MLflow run of the retraining that made a bundle, logging the run first if it does not exist."""
        wanted = f"tags.ccn_bundle = '{_tag(bundle)}' AND attributes.status = 'FINISHED'"
        if runs := self.client.search_runs([self.experiment], wanted, max_results=1):
            return runs[0]
        attempt = self.store.read("attempts", f"{bundle}.json") or {}
        tags = {"ccn_bundle": _tag(bundle)} | {name: attempt[name] for name in ("outcome", "reason") if name in attempt}
        milliseconds = int(1000 * datetime.fromisoformat(attempt["time"]).timestamp()) if attempt else None
        run = self.client.create_run(self.experiment, milliseconds, tags, bundle)
        self._log(run.info.run_id, bundle, attempt)
        self.client.set_terminated(run.info.run_id, end_time=milliseconds)
        return run

    def register_current(self) -> dict[str, str]:
        """Register the current bundle with the study's policy if that is new, and point the alias at its version."""
        if self.study.policy.budget is not None:
            return {"model": self.name, "skipped": _NOT_REGISTERED}
        name = self.store.current()
        bundle = self.store.load(name).following(self.study.policy)
        terms = storage.fingerprint(name, bundle.policy.to_json(), bundle.suite, asdict(self.study.request))[:16]
        if not self.client.search_registered_models(f"name = '{self.name}'"):
            self.client.create_registered_model(self.name)
        versions = self.client.search_model_versions(f"name = '{self.name}' AND tags.ccn_terms = '{terms}'")
        version = str(versions[0].version) if versions else self._register(name, bundle, terms)
        self.client.set_registered_model_alias(self.name, ALIAS, version)
        return {"model": self.name, "version": version}

    def _register(self, name: str, bundle: Bundle, terms: str) -> str:
        """Log a bundle's model in its retraining's run, and return its new version in the registry."""
        run = self.run_of(name).info
        path = f"model-{terms}"
        with scratch.folder() as folder:
            mlflow_model.save(bundle, folder / "model", self.study.request)
            self.client.log_artifacts(run.run_id, str(folder / "model"), path)
        tags = {"ccn_bundle": _tag(name), "ccn_terms": terms}
        return str(self.client.create_model_version(self.name, f"{run.artifact_uri}/{path}", run.run_id, tags).version)

    def _experiment(self) -> str:
        if experiment := self.client.get_experiment_by_name(self.name):
            return experiment.experiment_id
        if self.has_server:
            return self.client.create_experiment(self.name)
        # A bare database holds no files. MLflow would put them in the working folder, and open to all.
        artifacts = self.store.path("mlflow")
        if local := storage.local_path(artifacts):
            storage.make_folder(local, source=self.study.table)
            artifacts = local.resolve().as_uri()
        return self.client.create_experiment(self.name, artifacts)

    def _log(self, run: str, bundle: str, attempt: dict[str, Any]) -> None:
        from mlflow.entities import Metric, Param

        parameters = {}
        if storage.exists(self.store.path("bundles", bundle, MANIFEST)):
            manifest = read_manifest(self.store.path("bundles", bundle))
            roles = {role: value for role, value in manifest["study"]["roles"].items() if value not in (None, [])}
            parameters = manifest["settings"] | roles | {"data_hash": manifest["data_hash"]}
        numbers = {name: value for name, value in attempt.items() if name != "format_version"}
        if storage.exists(self.store.path(REPORTS, bundle, "metrics.json")):
            with storage.fetched(self.store.path(REPORTS, bundle)) as report:
                self.client.log_artifacts(run, str(report))
                metrics = storage.read_json(report / "metrics.json")
            for name in _ESTIMATES:
                numbers |= {name: metrics[name]["estimate"]}
                numbers |= {f"{name}_{end}": metrics[name][end] for end in ("low", "high")}
        now = int(1000 * datetime.now().timestamp())
        self.client.log_batch(
            run,
            [Metric(name, value, now, 0) for name, value in numbers.items() if isinstance(value, int | float)],
            [Param(name, str(value)) for name, value in parameters.items()],
        )


def _default_name(study: Study) -> str:
    """Return the default MLflow name: the outcome plus a hash of the store, so that studies never share an alias."""
    return f"ccn-{_tag(study.roles.outcomes[0])}-{storage.fingerprint(study.operations.store)[:6]}"


def _tag(text: str) -> str:
    """Return the text with special characters replaced by "_", as MLflow's search filters cannot bind values."""
    return re.sub(r"[^\w-]", "_", text, flags=re.ASCII)
