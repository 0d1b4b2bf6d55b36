"""Training a model for each repetition."""

from functools import partial
from pathlib import Path

from ccn_tasks import storage
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.fitting.fit import fit as fit_model
from ccn_tasks.pipeline.prepared import Prepared, Repetition, model_path
from ccn_tasks.processes import in_processes, progress
from ccn_tasks.settings import Settings


def train(data: Prepared, repetitions: int | None, settings: Settings, models: Path) -> None:
    """Train every repetition in local processes, into the folder `models`. A flow maps a task over them instead."""
    samples = data.training_samples(repetitions, settings.seed)
    names = list(samples)
    fits = in_processes([partial(fit, sample, settings) for sample in samples.values()])
    for position, model in progress(fits, "Training", len(samples)):
        save_model(model, models, names[position], data)


def fit(sample: Sample, settings: Settings) -> bytes:
    """Train a model on the sample, and return it serialised as bytes."""
    return fit_model(sample, settings).to_bytes()


def save_model(model: bytes, models: Path, repetition: Repetition, data: Prepared) -> None:
    """Write a repetition's model file, with no looser permissions than its data. An identical file is left alone."""
    path = model_path(models, repetition)
    if path.exists() and path.read_bytes() == model:
        return
    with storage.atomic_file(path, source=data.folder) as unfinished:
        unfinished.write_bytes(model)
