"""Retraining, and the tests that a new bundle must pass to replace the current one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from ccn_tasks import storage
from ccn_tasks.bundle.manifest import MANIFEST, SUITE, read_manifest
from ccn_tasks.bundle.policy_file import POLICY
from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.files.sql import snapshots
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.dropped import NO_OVERLAP
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.design import Design
from ccn_tasks.designs.missing import margin
from ccn_tasks.errors import InputError, quote
from ccn_tasks.evaluation.crossfit.held_out import forecasts
from ccn_tasks.evaluation.inference import calibration
from ccn_tasks.intervals import Averager
from ccn_tasks.operations import standing
from ccn_tasks.operations.store import PROMOTE, REPORTS, Store
from ccn_tasks.outcome.predictor import Predictor
from ccn_tasks.pipeline import staleness
from ccn_tasks.pipeline.plans import StudyPlan
from ccn_tasks.pipeline.prepared import FINAL, PreparedStudy, model_path
from ccn_tasks.study import Study

MIN_HOLDOUT_ROWS = 20
MOSTLY_CERTAIN = 0.9  # the share of rows with a deterministic recorded assignment at which retraining is refused
NO_REPORT = "no-report.txt"
BUSY = {"outcome": "skipped", "reason": "another retraining is running"}
_TRAINED_FROM = {field.name for field in fields(Roles)} | {"reading", "settings", "expectations"}


@dataclass(frozen=True)
class Attempt:
    """One retraining: train on all rows but the permanent holdout, then test on that. It can resume after a crash.

    Its methods need the table to have been prepared in `folder`.
    """

    store: Store
    plan: StudyPlan
    folder: Path  # for its working files
    inputs: str  # a hash of the user's inputs: the table, and the study's keys that affect training
    head: dict[str, Any] | None  # the last entry of the store's history, at the start
    study: Study  # the full study, policy included, with the plan's snapshot as its table

    @cached_property
    def data(self) -> PreparedStudy:
        """The prepared table."""
        return PreparedStudy(self.folder / "prepared")

    @cached_property
    def name(self) -> str:
        """The new bundle's name: a hash of the prepared data, the settings, the suite and the code."""
        code = [staleness.code_version(stage) for stage in ("train", "export")]
        return storage.fingerprint(self.data.facts, asdict(self.plan.settings), self.plan.suite(), code)[:16]

    def is_settled(self) -> bool:
        """Return whether retraining can be skipped, because an earlier attempt already tested this same bundle.

        The current bundle must be this one, or the one that it was compared with, if the study allowed that one then.
        """
        earlier = self.store.read("attempts", f"{self.name}.json")
        if not earlier or not self.head:
            return False
        allowed = [self.name] if earlier.get("objection") else [self.name, earlier["against"]]
        return self.head["bundle"] in allowed

    def skipped(self) -> dict[str, Any]:
        """Return the result to report when retraining is skipped because the data and the settings are unchanged."""
        return {"outcome": "skipped", "reason": "the data and the settings are unchanged", "bundle": self.name}

    def has_bundle(self) -> bool:
        """Return whether an earlier run has already put this attempt's bundle in the store."""
        try:
            self.store.load(self.name)
        except InputError:
            return False
        return True

    def training_rows(self) -> Sample:
        """Return the rows outside the permanent holdout. Raise InputError if it is too small or overlap is poor."""
        in_holdout = splits.permanent_holdout(self.data.sample.key)
        if in_holdout.sum() < MIN_HOLDOUT_ROWS:
            raise InputError(
                f"Promotion needs {MIN_HOLDOUT_ROWS} rows in the permanent holdout, but it has {in_holdout.sum()}."
            )
        rows = self.data.sample[~in_holdout]
        _require_overlap(Design.of(rows).identification.certain_rows(rows), MOSTLY_CERTAIN)
        return rows

    def check_overlap(self, rows: Sample, models: Path) -> None:
        """Raise InputError if no propensities were recorded and the model's fitted ones show too little overlap."""
        from ccn_tasks.model.fitted import Fitted

        treatment, _, identification = Design.of(rows)
        fitted = Fitted.from_bytes(model_path(models, FINAL).read_bytes()).propensities(rows.covariates).T
        _require_overlap(identification.arms_in_reach(rows, fitted) < treatment.needed_in_reach(rows.arms), NO_OVERLAP)

    def write_report(self, models: Path) -> None:
        """Store the model's evaluation on the permanent holdout, or a note of why it cannot be evaluated."""
        from ccn_tasks.operations.reporting import evaluate_on_holdout

        folder = self.store.path(REPORTS, self.name)
        try:
            evaluation = evaluate_on_holdout(model_path(models, FINAL), self.study, self.data.sample)
        except InputError as error:
            why = f"The permanent holdout, a fifth of the rows, cannot be evaluated. {error.detail}\n"
            storage.write_text(storage.join(folder, NO_REPORT), why, source=self.plan.table)
        else:
            evaluation.save(folder, source=self.plan.table)

    def draft(self) -> Path:
        """Return a folder to export to, seeded with the current bundle (if still allowed) to keep its suite's edits."""
        draft = self.folder / "draft"
        storage.remove(draft)
        if self.head and not _objection(self.store.load(self.head["bundle"]), self.data.sample):
            with storage.fetched(self.store.path("bundles", self.head["bundle"])) as current:
                storage.copy(current, draft)
        return draft

    def facts(self, rows: Sample) -> dict[str, Any]:
        """Return the manifest entries that later retrainings read: the holdout's key columns and the inputs' hash."""
        return {"holdout": _holdout_columns(rows), "inputs": self.inputs}

    def store_bundle(self, draft: Path) -> None:
        """Copy the exported bundle into the store."""
        with storage.atomic_folder(self.store.path("bundles", self.name), MANIFEST, source=draft) as folder:
            for name in (MANIFEST, SUITE, *read_manifest(draft)["files"]):
                shutil.copyfile(draft / name, folder / name)
            (folder / POLICY).write_text(storage.to_json(self.study.policy.to_json()), "utf-8")

    def conclude(self) -> dict[str, Any]:
        """Test the new bundle against the current one, promote it if it passes, and record and return the result."""
        sample = self.data.sample
        against = self.head and self.head["bundle"]
        current = self.store.load(against) if against and against != self.name else None
        objection = _objection(current, sample) if current else None
        if not objection and self.store.read("attempts", f"{self.name}.json"):
            return self.skipped()
        candidate = self.store.load(self.name)
        result = _compare(candidate, current, objection, sample[splits.permanent_holdout(sample.key)])
        result |= {"bundle": self.name, "against": against, "objection": objection}
        if result["outcome"] == "promoted" and against != self.name:
            if self.head and self.head["action"] != PROMOTE:
                result |= self._after_rollback(result["reason"], candidate, objection)
            if result["outcome"] == "promoted":
                self.store.promote(self.name, self.head)
        self.store.keep_policy(self.study)
        self.store.add(result, "attempts", f"{self.name}.json", source=self.plan.table)
        storage.remove(self.folder / "cache")
        written = (self.store.path(REPORTS, self.name, name) for name in ("report.html", NO_REPORT))
        return result | {"report": next(filter(storage.exists, written), None)}

    def _after_rollback(self, reason: str, candidate: Bundle, objection: str | None) -> dict[str, str]:
        """Return changes to a promotion's result after a rollback: "held", unless the table or the study is new.

        New code or libraries alone do not end a rollback.
        """
        for name in {entry["bundle"] for entry in self.store.records("history")}:
            with suppress(InputError):  # somebody has deleted that bundle
                earlier = read_manifest(self.store.path("bundles", name))
                # Bundles with no `inputs` in their manifest tell only of their table.
                same_table = earlier["data_hash"] == candidate.manifest["data_hash"] and not objection
                if earlier["inputs"] == self.inputs if "inputs" in earlier else same_table:
                    advice = f"To use it all the same, run ccn rollback --to {self.name}"
                    return {"outcome": "held", "reason": f"a rollback is in force, and the data is not new. {advice}"}
        return {"reason": f"{reason}. This ends the rollback, since the table or the study has changed"}


@contextmanager
def attempt(study: Study) -> Iterator[Attempt | None]:
    """Provide an `Attempt` on a snapshot of the study's table, or None if this machine is already retraining it."""
    if not snapshots.is_there(study.table):
        raise InputError(f"The table {quote(study.table)} must be a file, but there is no such file.")
    store = Store(study.operations.store)
    if not store.local_folder().exists():
        storage.make_folder(store.local_folder(), source=study.table)
    storage.check_exclusive(store.location)
    store.keep_policy(study)
    with store.lock("retrain") as acquired:
        if not acquired:
            yield None
            return
        folder = store.local_folder() / "work"
        with snapshots.snapshot(study.table) as table:
            storage.make_folder(folder, source=table)
            # The policy is left out. It changes no model, and may use columns that only cohorts have.
            bare = Study(table=str(table), **{name: getattr(study, name) for name in _TRAINED_FROM})
            plan = StudyPlan(
                source="", table=bare.table, repetitions=None, settings=bare.settings, dask=study.dask, study=bare
            )
            keys = bare.model_dump(mode="json", exclude={"table", "expectations"}, exclude_defaults=True)
            inputs = storage.fingerprint(storage.digest(table), keys, bare.suite())
            try:
                yield Attempt(store, plan, folder, inputs, store.head(), study.model_copy(update={"table": bare.table}))
            finally:
                for name in ("prepared", "models", "draft"):
                    storage.remove(folder / name)


def _holdout_columns(sample: Sample) -> list[str]:
    """Return the names (columns, or arms) whose values are hashed to choose the rows of the permanent holdout."""
    unit = sample.roles.unit
    treatment = [sample.roles.treatment] if sample.arms.doses else sample.arms.names
    return [name.casefold() for name in ([unit] if unit else [*sample.covariates, *treatment])]


def _require_overlap(lacking: np.ndarray, limit: float) -> None:
    if lacking.mean() >= limit:
        raise InputError(
            f"Retraining needs overlap, but {lacking.mean():.0%} of the rows had next to no chance of some arm. "
            "Randomise a share of the decisions (operations.explore), and name their probability as the propensity."
        )


def _objection(bundle: Bundle, sample: Sample) -> str | None:
    """Return the reason why the study's present sample rules out a bundle, or None if the bundle is still allowed."""
    if why := standing.objection(bundle, sample.roles, list(sample.covariates), sample.arms):
        return why
    try:
        bundle.encoder.cells(sample.covariates)
    except InputError:
        return "it cannot read the covariates as they are now written"
    return None


def _compare(candidate: Bundle, current: Bundle | None, objection: str | None, test: Sample) -> dict[str, Any]:
    """Test the candidate on the holdout. Return the `outcome` ("promoted" or "rejected"), its `reason` and the scores.

    With several outcomes, each must pass. The scores are those of the first that fails, or else of the first outcome.
    """
    if current and not objection and current.manifest.get("holdout") != _holdout_columns(test):
        objection = "it may have been trained on the rows that are now held out"
    names = candidate.outcomes
    results = []
    for at, name in enumerate(names):
        rival = current.margin(current.outcomes[at]) if current and not objection else None
        results.append(
            result := _compare_margin(candidate.margin(name), rival, objection, margin(test, at), len(names))
        )
        if result["outcome"] == "rejected":
            return result | {"reason": result["reason"] + f", for {quote(name)}" * (len(names) > 1)}
    return results[0]


def _compare_margin(
    candidate: Predictor, current: Predictor | None, objection: str | None, test: Sample, outcomes: int
) -> dict[str, Any]:
    treatment, response, identification = Design.of(test)
    test = response.within_reach(test, candidate, *([current] if current else []))  # a span that both bundles cover
    observation = response.observation(test)
    test = replace(test, weight=identification.comparable_weights(test))
    scores = forecasts(candidate, test, observation)
    calibrated = calibration.by_arm(test, scores.pit, {"crps": scores.crps})
    result = {
        "holdout_rows": len(test),
        "crps": calibrated["crps"]["estimate"],
        "coverage_90": calibrated["coverage_90"]["estimate"],
    }
    if not calibrated["calibrated"]:
        return result | {"outcome": "rejected", "reason": "it is not calibrated on the permanent holdout"}
    if current is None:
        why = f"the current bundle is no rival, because {objection}" if objection else "has no rival"
        return result | {"outcome": "promoted", "reason": f"it is calibrated, and {why}"}
    arm = treatment.positions(test, current.arms)
    shared = arm >= 0  # the current bundle may lack a new arm
    before = forecasts(current, replace(test, arm=arm)[shared], observation[shared]).crps
    change = Averager.of(test.weight[shared], test.key[shared]).interval(scores.crps[shared] - before)
    result |= {"crps_change": change["estimate"], "crps_change_se": change["se"]}
    # Bonferroni's rule, or with many outcomes luck alone would reject nearly every bundle.
    allowed = 1.0 if outcomes == 1 else -NormalDist().inv_cdf(NormalDist().cdf(-1) / outcomes)
    if change["estimate"] <= allowed * np.nan_to_num(change["se"]):
        return result | {"outcome": "promoted", "reason": "it is calibrated, and its CRPS is no worse"}
    errors = "one paired standard error" if outcomes == 1 else f"{allowed:.2f} paired standard errors"
    return result | {"outcome": "rejected", "reason": f"its CRPS is worse by more than {errors}"}
