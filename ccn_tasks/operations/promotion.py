"""Retraining, and the tests that a new bundle must pass to replace the current one."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks import storage
from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data import splits
from ccn_tasks.data.reading import open_table
from ccn_tasks.data.sample import Sample, make_sample
from ccn_tasks.errors import InputError, quote
from ccn_tasks.evaluation import calibration
from ccn_tasks.evaluation.estimates import Averager
from ccn_tasks.evaluation.held_out import hold_out, window
from ccn_tasks.evaluation.policy import floors
from ccn_tasks.evaluation.verdict import NO_OVERLAP
from ccn_tasks.operations.store import Store
from ccn_tasks.study import Study

LEAST_HELD = 20
MOSTLY_CERTAIN = 0.9  # recorded assignments may be certain this often, if the rest were randomised


def attempt_name(study: Study) -> str:
    """A name for everything that a bundle is trained from."""
    with storage.fetched(study.table) as path:
        if not path.is_file():
            raise InputError(f"The table {quote(study.table)} must be a file, but there is no such file.")
        return _name(study, storage.digest(path))


def _name(study: Study, digest: str) -> str:
    parts = (asdict(study.roles), asdict(study.reading), asdict(study.settings), study.suite())
    return storage.fingerprint(digest, *parts)[:16]


def is_settled(study: Study) -> bool:
    return Store(study.operations.store).read("attempts", f"{attempt_name(study)}.json") is not None


def retrain(study: Study) -> dict[str, Any]:
    """Train on all but the lasting holdout, judge on it, and promote or not. Any step can resume after a crash."""
    store = Store(study.operations.store)
    with store.lock("retrain") as mine, storage.snapshot(study.table) as table:
        if not mine:
            return {"outcome": "skipped", "reason": "another retraining is running"}
        name, head = _name(study, digest := storage.digest(table)), store.head()
        if store.read("attempts", f"{name}.json"):
            return {"outcome": "skipped", "reason": "the data and the settings are unchanged", "bundle": name}
        with open_table(table, study.reading, study.roles.named) as source:
            cells = source.read()
        sample = make_sample(cells, study.roles, source.spelling)
        sample, held = (
            replace(sample, notes=sample.notes | {"hash": digest}),
            splits.lasting_holdout(sample.key),
        )
        if held.sum() < LEAST_HELD:
            raise InputError(f"Promotion needs {LEAST_HELD} rows in the lasting holdout, but it has {held.sum()}.")
        current = store.load(head["bundle"]) if head and head["bundle"] != name else None
        if current and current.manifest["holdout"] != _holdout(sample):
            raise InputError(
                "The lasting holdout is chosen by other columns than before, so the bundles cannot be compared fairly. "
                "Restore the id or the cluster (with neither, the covariates and arms), or start a new store."
            )
        _train(study, sample[~held], store.path("bundles", name), _holdout(sample))
        found = _judge(store.load(name), current, sample[held], cells) | {
            "bundle": name,
            "against": head and head["bundle"],
        }
        # The history decides, in case a run died after promoting and somebody has rolled back since.
        if found["outcome"] == "promoted" and not any(entry["bundle"] == name for entry in store.records("history")):
            store.promote(name, head)
        store.add(found, "attempts", f"{name}.json")
        return found


def _holdout(sample: Sample) -> list[str]:
    """What the lasting holdout is hashed from."""
    unit = sample.roles.cluster or sample.roles.id
    return [name.casefold() for name in ([unit] if unit else [*sample.covariates, *sample.arms.names])]


def _train(study: Study, sample: Sample, location: str, holdout: list[str]) -> None:
    from ccn_tasks.bundle.export import export
    from ccn_tasks.bundle.scorer import load
    from ccn_tasks.model.fitting import fit

    try:
        load(location)
    except InputError:
        if sample.propensity is not None:
            _need_overlap(np.nanmax(sample.propensity, 1) > 1 - floors(sample).min(), MOSTLY_CERTAIN)
        model = fit(sample, study.settings)
        if sample.propensity is None:
            chances = model.propensity.predict(model.encoder.features(sample.covariates))
            _need_overlap(np.any(chances < floors(sample), axis=1), NO_OVERLAP)
        export(model, location, facts={"holdout": holdout}, suite=study.suite())


def _need_overlap(lacking: np.ndarray, limit: float) -> None:
    if lacking.mean() >= limit:
        raise InputError(
            f"Retraining needs overlap, but {lacking.mean():.0%} of the rows had next to no chance of some arm. "
            "Randomise a share of the decisions (operations.explore), and name their probability as the propensity."
        )


def _judge(candidate: Bundle, current: Bundle | None, test: Sample, cells: pd.DataFrame) -> dict[str, Any]:
    scores = hold_out(candidate, test, None, window(test.y))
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
    # The current bundle may lack a new arm, or use a column that the study has dropped.
    arm = np.array([-1 if (at := current.arms.get(value)) is None else at for value in test.arms.values])[test.arm]
    if not (shared := arm >= 0).any():
        raise InputError("The new bundle has no arm in common with the current one. Start a new store.")
    columns = cells.loc[test.covariates.index].assign(
        **{name: test.covariates[name] for name in test.covariates if name in current.encoder.names}
    )
    before = hold_out(current, replace(test, covariates=columns, arm=arm)[shared], None, window(test.y)).crps
    change = Averager.of(test.weight[shared], test.key[shared]).interval(scores.crps[shared] - before)
    found |= {"crps_change": change["estimate"], "crps_change_se": change["se"]}
    if change["estimate"] <= np.nan_to_num(change["se"]):
        return found | {"outcome": "promoted", "reason": "it is calibrated, and its CRPS is no worse"}
    return found | {"outcome": "rejected", "reason": "its CRPS is worse by more than one paired standard error"}
