"""Scoring each cohort file in an inbox exactly once.

A file is known by the hash of its bytes. Its *claim* fixes the bundle, the request and the output's name before any
work, so whichever run finishes it writes the same scores to the same place. Its *record* comes last.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ccn_tasks import storage
from ccn_tasks.bundle.checking import check_cohort
from ccn_tasks.bundle.cohorts import score_file
from ccn_tasks.data.reading import Reading
from ccn_tasks.data.validation import BadSuite
from ccn_tasks.decision.scores import Request, Submit
from ccn_tasks.errors import InputError
from ccn_tasks.operations.store import Store
from ccn_tasks.study import Study

_UNFINISHED = (".part", ".partial", ".filepart", ".tmp", ".crdownload", ".download", "~")


class Arrival(NamedTuple):
    name: str
    state: str  # changes whenever the file does


def arrivals(study: Study) -> list[Arrival]:
    """The files that are finished and not yet dealt with."""
    seen = set(storage.names_in(Store(study.operations.store).path("seen")))
    settled = time.time() - study.operations.settle_seconds
    found = [arrival for arrival, changed in _listing(study) if changed <= settled and arrival.state not in seen]
    if storage.is_url(study.operations.inbox) or not found:
        return found
    folder, writing = Path(study.operations.inbox).resolve(), _open_for_writing()
    return [arrival for arrival in found if str(folder / arrival.name) not in writing]


def score_arrival(study: Study, arrival: Arrival, submit: Submit | None = None) -> dict[str, Any]:
    """What became of the file: its `status` is "scored", "rejected", "repeat" or "left" (for a later run)."""
    store, about = Store(study.operations.store), {"file": arrival.name}
    source = storage.join(study.operations.inbox, arrival.name)
    if not _unchanged(study, arrival):
        return about | {"status": "left"}
    with suppress(_Vanished), _snapshot(source) as copy, store.lock((digest := storage.digest(copy))[:3]) as mine:
        if not mine or not _unchanged(study, arrival):
            return about | {"status": "left"}
        result = {"status": "repeat"}
        if not store.read("scored", f"{digest}.json"):
            result = _score(study, store, copy, digest, submit)
        if result["status"] != "rejected":
            store.add(about | {"input_hash": digest}, "seen", arrival.state)
        elif _unchanged(study, arrival):
            storage.remove(source)
        return about | result
    return about | {"status": "left"}


def _score(study: Study, store: Store, copy: Path, digest: str, submit: Submit | None) -> dict[str, Any]:
    kept, load = f"{digest[:12]}-{copy.name}", cache(store.load)
    while (claim := store.read("claims", f"{digest}.json")) is None:
        request = replace(study.request, explore=study.operations.explore, seed=study.settings.seed)
        output = f"{copy.stem}-{digest[:12]}.{study.operations.format}"
        current = store.current()
        wish = {"bundle": current, "request": asdict(request), "reading": asdict(study.reading)}
        # A fault in the study or the bundle is no reason to set a file aside.
        request.goal(load(current).arms)
        store.add(
            wish | {"file": copy.name, "input_hash": digest, "cohort": kept, "output": output},
            "claims",
            f"{digest}.json",
        )
    bundle, request, reading = load(claim["bundle"]), Request(**claim["request"]), Reading(**claim["reading"])
    try:
        checked = check_cohort(bundle, copy, reading)
        counts = score_file(
            bundle, copy, storage.join(study.operations.scores, claim["output"]), request, reading, submit=submit
        )
    except BadSuite:
        storage.remove(store.path("claims", f"{digest}.json"))
        raise
    except InputError as error:
        storage.copy(copy, store.path("rejected", kept))
        storage.write_text(store.path("rejected", f"{kept}.reason.txt"), f"{error.detail}\n")
        storage.remove(store.path("claims", f"{digest}.json"))
        return {"status": "rejected", "reason": error.public}
    storage.copy(copy, store.path("cohorts", claim["cohort"]))
    hashes = {
        "bundle_hash": bundle.manifest["hash"],
        "utility_hash": storage.fingerprint(request.goal(bundle.arms).describe()),
    }
    first = store.add(claim | hashes | counts | checked, "scored", f"{digest}.json")
    return {"status": "scored" if first else "repeat", "bundle": claim["bundle"]} | counts | checked


class _Vanished(Exception):
    """Another run set the file aside while this one was reaching for it."""


@contextmanager
def _snapshot(source: str) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            copy = stack.enter_context(storage.snapshot(source))
        except FileNotFoundError:
            raise _Vanished from None
        yield copy


def _listing(study: Study, only: str | None = None) -> Iterator[tuple[Arrival, float]]:
    fs, folder = storage.filesystem(study.operations.inbox)
    for name in [only] if only else storage.names_in(study.operations.inbox):
        if name.startswith("~$") or name.lower().endswith(_UNFINISHED):
            continue
        with suppress(FileNotFoundError):
            if (info := fs.info(f"{folder}/{name}"))["type"] == "file":
                changed = (
                    info["mtime"] if isinstance(info.get("mtime"), float) else fs.modified(info["name"]).timestamp()
                )
                yield (
                    Arrival(name, storage.fingerprint(name, info["size"], changed, info.get("ETag"), info.get("ino"))),
                    changed,
                )


def _unchanged(study: Study, arrival: Arrival) -> bool:
    return any(found == arrival for found, _ in _listing(study, arrival.name))


def _open_for_writing() -> set[str]:
    """Files that a process on this machine is writing, as far as the system will say."""
    found = set()
    for process in psutil.process_iter(["open_files"]):
        found |= {file.path for file in process.info["open_files"] or () if getattr(file, "mode", "r") != "r"}
    return found
