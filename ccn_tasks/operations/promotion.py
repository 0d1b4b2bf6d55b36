"""Retraining, and the tests that a new bundle must pass to replace the current one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ccn_tasks import storage
from ccn_tasks.bundle.manifest import MANIFEST, SUITE, read_manifest
from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.sample import Roles, Sample
from ccn_tasks.errors import InputError, listing, quote
from ccn_tasks.evaluation.crossfit.held_out import hold_out, window, within_reach
from ccn_tasks.evaluation.estimates import calibration
from ccn_tasks.evaluation.estimates.censoring import Censoring
from ccn_tasks.evaluation.estimates.means import Averager
from ccn_tasks.evaluation.estimates.policy import floors
from ccn_tasks.evaluation.report.verdict import NO_OVERLAP
from ccn_tasks.operations.store import PROMOTE, Store
from ccn_tasks.pipeline import stages, staleness
from ccn_tasks.pipeline.stages import FINAL, Plan
from ccn_tasks.study import Study

LEAST_HELD = 20
MOSTLY_CERTAIN = 0.9  # recorded assignments may be certain this often, if the rest were randomised
BUSY = {"outcome": "skipped", "reason": "another retraining is running"}
_TRAINED_FROM = {field.name for field in fields(Roles)} | {"reading", "settings", "expectations"}


@dataclass(frozen=True)
class Attempt:
    """One retraining: on all but the lasting holdout, which then judges it. Any step can resume after a crash."""

    store: Store
    plan: Plan
    folder: Path  # for its work
    name: str  # of all that its bundle rests on, by the rule in `staleness`
    inputs: str  # of the user's part of that: the table, and what the study says
    head: dict[str, Any] | None  # the store's, at the start

    def settled(self) -> dict[str, Any] | None:
        """The result, if this was tried before, and the study was then found to allow the bundle that is current."""
        tried = self.store.read("attempts", f"{self.name}.json")
        if not tried or not self.head:
            return None
        allowed = [self.name] if tried.get("objection") else [self.name, tried["against"]]
        return self._skipped() if self.head["bundle"] in allowed else None

    def has_bundle(self) -> bool:
        try:
            self.store.load(self.name)
        except InputError:
            return False
        return True

    def training_rows(self, sample: Sample) -> Sample:
        held = splits.lasting_holdout(sample.key)
        if held.sum() < LEAST_HELD:
            raise InputError(f"Promotion needs {LEAST_HELD} rows in the lasting holdout, but it has {held.sum()}.")
        rows = sample[~held]
        if rows.propensity is not None:
            _need_overlap(np.nanmax(rows.propensity, 1) > 1 - floors(rows).min(), MOSTLY_CERTAIN)
        return rows

    def check_overlap(self, rows: Sample, models: Path) -> None:
        """Where no chances were recorded, only the fitted ones can show a lack of overlap."""
        from ccn_tasks.model.fitted import Fitted

        if rows.propensity is None:
            model = Fitted.from_bytes(stages.model_path(models, FINAL).read_bytes())
            _need_overlap(np.any(model.chances(rows.covariates) < floors(rows), axis=1), NO_OVERLAP)

    def draft(self, sample: Sample) -> Path:
        """A folder to export to. It holds the current bundle, if allowed, so that the edits to its suite are kept."""
        storage.remove(draft := self.folder / "draft")
        if self.head and not _objection(self.store.load(self.head["bundle"]), sample):
            with storage.fetched(self.store.path("bundles", self.head["bundle"])) as current:
                storage.copy(current, draft)
        return draft

    def keep(self, draft: Path) -> None:
        with storage.atomic_folder(self.store.path("bundles", self.name), MANIFEST, source=draft) as folder:
            for name in (MANIFEST, SUITE, *read_manifest(draft)["files"]):
                shutil.copyfile(draft / name, folder / name)

    def facts(self, rows: Sample) -> dict[str, Any]:
        """What later retrainings need in this bundle's manifest."""
        return {"holdout": _holdout(rows), "inputs": self.inputs}

    def conclude(self, sample: Sample) -> dict[str, Any]:
        """Judge the bundle, promote it or not, and record why."""
        against = self.head and self.head["bundle"]
        current = self.store.load(against) if against and against != self.name else None
        objection = _objection(current, sample) if current else None
        if not objection and self.store.read("attempts", f"{self.name}.json"):
            return self._skipped()
        candidate = self.store.load(self.name)
        found = _judge(candidate, current, objection, sample[splits.lasting_holdout(sample.key)])
        found |= {"bundle": self.name, "against": against, "objection": objection}
        if found["outcome"] == "promoted" and against != self.name:
            if self.head and self.head["action"] != PROMOTE:
                found |= self._after_rollback(found["reason"], candidate, objection)
            if found["outcome"] == "promoted":
                self.store.promote(self.name, self.head)
        self.store.add(found, "attempts", f"{self.name}.json", source=self.plan.origin)
        storage.remove(self.folder / "cache")
        return found

    def _skipped(self) -> dict[str, Any]:
        return {"outcome": "skipped", "reason": "the data and the settings are unchanged", "bundle": self.name}

    def _after_rollback(self, reason: str, candidate: Bundle, objection: str | None) -> dict[str, str]:
        """A rollback lasts until the user's inputs change. New code or libraries alone do not end it."""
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
    """A retraining on the table as it is now, or None if this machine is busy with one."""
    if not storage.exists(study.table):
        raise InputError(f"The table {quote(study.table)} must be a file, but there is no such file.")
    store = Store(study.operations.store)
    if not store.local_folder().exists():
        stages.guard(store.local_folder(), study.table)
    storage.check_exclusive(store.location)
    with store.lock("retrain") as mine:
        if not mine:
            yield None
            return
        folder = store.local_folder() / "work"
        with storage.snapshot(study.table) as table:
            stages.guard(folder, table)
            # Utilities are left out. They change no bundle, and may use columns that only cohorts have.
            given = Study(table=str(table), **{name: getattr(study, name) for name in _TRAINED_FROM})
            plan = Plan("", given, None, 0, given.settings, dask=study.dask)
            digest = storage.digest(table)
            bases = [staleness.basis(stage, plan) for stage in ("validate", "prepare", "train", "export")]
            name = storage.fingerprint(digest, bases, staleness.code(Attempt))[:16]
            said = given.model_dump(mode="json", exclude={"table", "expectations"}, exclude_defaults=True)
            try:
                yield Attempt(store, plan, folder, name, storage.fingerprint(digest, said, given.suite()), store.head())
            finally:
                for copy in ("prepared", "models", "draft"):
                    storage.remove(folder / copy)


def _holdout(sample: Sample) -> list[str]:
    """What the lasting holdout is hashed from."""
    unit = sample.roles.cluster or sample.roles.id
    return [name.casefold() for name in ([unit] if unit else [*sample.covariates, *sample.arms.names])]


def _need_overlap(lacking: np.ndarray, limit: float) -> None:
    if lacking.mean() >= limit:
        raise InputError(
            f"Retraining needs overlap, but {lacking.mean():.0%} of the rows had next to no chance of some arm. "
            "Randomise a share of the decisions (operations.explore), and name their probability as the propensity."
        )


def _objection(bundle: Bundle, sample: Sample) -> str | None:
    """Why the study, as it now is, does not allow a bundle."""
    for role in ("treatment", "outcome", "id"):
        before, now = bundle.study["roles"][role], getattr(sample.roles, role)
        if before and not (now and Header([now]).get(before)):
            return f"its {role} is {quote(before)}, and the study's is not"
    before, now = bundle.study["roles"].get("event"), sample.roles.event
    if bool(before) != bool(now) or (before and now and not Header([now]).get(before)):
        return f"its event is {quote(before)}, and the study's is not" if before else "it takes no time to be censored"
    if sample.roles.horizon not in (None, bundle.support.horizon):
        return "its horizon is not the study's"
    covariates = Header(sample.covariates.columns)
    if dropped := [name for name in bundle.encoder.names if not covariates.get(name)]:
        return f"it uses {listing(dropped)}, which the study does not"
    if removed := [arm for arm in bundle.arms.values if sample.arms.get(arm) is None]:
        return f"it can decide on {listing(removed)}, which the study does not offer"
    reference = sample.roles.reference
    if reference is not None and bundle.arms.get(reference) != bundle.arms.reference:
        return f"its reference arm is not {quote(reference)}"
    try:
        bundle.encoder.cells(sample.covariates)
    except InputError:
        return "it cannot read the covariates as they are now written"
    return None


def _judge(candidate: Bundle, current: Bundle | None, objection: str | None, test: Sample) -> dict[str, Any]:
    # Censored times are judged over a span that both bundles cover.
    test = within_reach(test, candidate, *([current] if current and not objection else []))
    censoring = Censoring.of(test)
    scores = hold_out(candidate, test, None, window(test.y), censoring=censoring)
    calibrated = calibration.by_arm(test, scores.pit, {"crps": scores.crps})
    found = {
        "holdout_rows": len(test),
        "crps": calibrated["crps"]["estimate"],
        "coverage_90": calibrated["coverage_90"]["estimate"],
    }
    if not calibrated["calibrated"]:
        return found | {"outcome": "rejected", "reason": "it is not calibrated on the lasting holdout"}
    if current is None:
        return found | {"outcome": "promoted", "reason": "it is calibrated, and has no rival"}
    if objection or current.manifest.get("holdout") != _holdout(test):
        why = objection or "it may have been trained on the rows that are now held out"
        return found | {"outcome": "promoted", "reason": f"it is calibrated, and the current bundle is no rival: {why}"}
    arm = np.array([-1 if (at := current.arms.get(value)) is None else at for value in test.arms.values])[test.arm]
    shared = arm >= 0  # the current bundle may lack a new arm
    censoring = censoring and censoring[shared]
    before = hold_out(current, replace(test, arm=arm)[shared], None, window(test.y), censoring=censoring).crps
    change = Averager.of(test.weight[shared], test.key[shared]).interval(scores.crps[shared] - before)
    found |= {"crps_change": change["estimate"], "crps_change_se": change["se"]}
    if change["estimate"] <= np.nan_to_num(change["se"]):
        return found | {"outcome": "promoted", "reason": "it is calibrated, and its CRPS is no worse"}
    return found | {"outcome": "rejected", "reason": "its CRPS is worse by more than one paired standard error"}
