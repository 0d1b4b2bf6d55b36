"""Exporting a run's bundle."""

from pathlib import Path
from typing import Any

from ccn_tasks import storage
from ccn_tasks.bundle.export import export as write_bundle
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.pipeline.prepared import Prepared, model_path
from ccn_tasks.storage import Location

MANIFEST_METRICS = ("data", "model", "true_model", "policy_value", "advantage")


def export(
    data: Prepared,
    models: Path,
    metrics: dict[str, Any],
    bundle: Location,
    *,
    facts: dict[str, Any],
    suite: dict[str, Any] | None,
    policy: dict[str, Any] | None,
    source: Location | None,
) -> None:
    """Export the run's model as a bundle. The model is chosen beforehand (`data.exported`), never by a test score.

    `facts` are added to the manifest, and `suite` to the expectations. The bundle gets no looser permissions than
    `source`.
    """
    model = Fitted.from_bytes(model_path(models, data.exported).read_bytes())
    kept = {name: metrics[name] for name in MANIFEST_METRICS if name in metrics}
    facts = {"metrics": kept or None, "prepared_hash": data.facts["table_hash"]} | facts
    write_bundle(model, bundle, facts=facts, suite=suite, policy=policy)
    if folder := storage.local_path(bundle):
        storage.restrict(folder, source)
