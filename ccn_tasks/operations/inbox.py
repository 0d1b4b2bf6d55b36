"""Scoring each cohort file in an inbox exactly once.

A file is identified by the hash of its bytes. Before any work, a *claim* in the store fixes the bundle, the request and
the output's name, so whichever run finishes the file writes the same scores to the same place. A claim lapses if the
study changes before its scores are delivered. The file's *record*, which marks it as scored, is written last.

An inbox may be a query. The rows of the people who are due a decision are then treated as one file, which is identified
by a hash of those rows that ignores their order.
"""

import errno
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from pyarrow import parquet

from ccn_tasks import scratch, storage
from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.cohorts.checking import check_cohort
from ccn_tasks.cohorts.scoring import score_file
from ccn_tasks.data.files.columnar import PARQUET
from ccn_tasks.data.files.reading import Reading, open_table
from ccn_tasks.data.files.sql import snapshots
from ccn_tasks.data.files.sql.locations import Query
from ccn_tasks.decision.executor import Executor
from ccn_tasks.decision.policy import Policy
from ccn_tasks.decision.request import Request
from ccn_tasks.errors import InputError, SetupError
from ccn_tasks.operations import delivery, due
from ccn_tasks.operations.standing import objection_of_study
from ccn_tasks.operations.store import Store
from ccn_tasks.storage import Location
from ccn_tasks.study import Study

_UNFINISHED = (".part", ".partial", ".filepart", ".tmp", ".crdownload", ".download", "~")
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\:*?\ud800-\udfff]")
LANGUAGE = 2  # the expression language's version. In a claim without it, the outcome's name means a cohort column
PENDING = "pending"  # the store's folder for a query's rows, until their scores are recorded
LONGEST_NAME = 200  # bytes, which leaves room for a hash and an ending within a file system's 255


class Arrival(NamedTuple):
    """A file in the inbox, or a folder of Parquet parts."""

    name: str
    state: str  # changes whenever the file does

    @property
    def plain_name(self) -> str:
        """The name, shortened and with unsafe characters replaced, so that it suits any file system, URL or message."""
        name = _UNSAFE.sub("_", self.name).encode()
        half = LONGEST_NAME // 2
        return (name if len(name) <= LONGEST_NAME else name[:half] + name[-half:]).decode(errors="ignore")


@dataclass(frozen=True)
class ScoringSpec:
    """The bundle, scoring options and reading options with which one inbox file is scored."""

    bundle: Bundle
    request: Request
    reading: Reading

    @classmethod
    def of(cls, store: Store, claim: dict[str, Any]) -> "ScoringSpec":
        """Return the spec that is stored in a file's claim, or in the record of a scored file."""
        options = dict(claim["request"])
        policy = Policy(**{each.name: options.pop(each.name, None) for each in fields(Policy)})
        return cls(store.load(claim["bundle"]).following(policy), Request(**options), Reading(**claim["reading"]))

    @property
    def hash(self) -> str:
        """A hash of the bundle, its suite and all options. It is equal for files that are checked and scored alike."""
        bundle = self.bundle
        request = asdict(self.request) | asdict(bundle.policy)
        return storage.fingerprint(bundle.manifest["hash"], bundle.suite, request, asdict(self.reading))

    def score(self, cohort: Location, output: Location, executor: Executor | None = None) -> dict[str, Any]:
        """Validate and score a cohort, and return its counts, flags and drift."""
        checked = check_cohort(self.bundle, cohort, self.reading)
        return score_file(self.bundle, cohort, output, self.request, self.reading, executor=executor) | checked

    def can_score(self, table: Location) -> bool:
        """Return whether a table passes validation and can be scored, by scoring it and discarding the result."""
        with suppress(InputError), scratch.folder() as folder:
            return bool(self.score(table, folder / "scores.parquet"))
        return False

    def can_read_covariates(self, table: Location) -> bool:
        """Return whether a table has all of the bundle's covariates, each in a form that the bundle can parse."""
        with suppress(InputError), open_table(table, self.reading, self.bundle.encoder.names) as source:
            for batch in source.batches():
                self.bundle.encoder.cells(batch, source.spelling)
            return True
        return False


def arrivals(study: Study) -> list[Arrival]:
    """Return the inbox files that are fully written and not yet handled. Any that a run crashed on go last."""
    store = Store(study.operations.store)
    store.keep_policy(study)
    if isinstance(study.operations.inbox, Query):  # only running it can tell whether its rows are new
        return [Arrival(snapshots.NAME, "")]
    seen = set(storage.names_in(store.path("seen")))
    settled = time.time() - study.operations.settle_seconds
    ready = [arrival for arrival, changed in _listing(study) if changed <= settled and arrival.state not in seen]
    if len(ready) < 2:
        return ready
    unfinished = set(storage.names_in(store.path("claims"))) - set(storage.names_in(store.path("scored")))
    begun = {claim["file"] for name in unfinished if (claim := store.read("claims", name))}
    return sorted(ready, key=lambda arrival: arrival.plain_name in begun)


def score_arrival(study: Study, arrival: Arrival, executor: Executor | None = None) -> dict[str, Any]:
    """Score one inbox file. Return a result whose `status` is "scored", "rejected", "repeat" or "left" (for later).

    For a query, the status may also be "empty", or "unchanged" since an earlier run. An error that is not the file's
    fault is raised, and the file stays in the inbox.
    """
    store = Store(study.operations.store)
    about = {"file": arrival.plain_name}
    if isinstance(study.operations.inbox, Query):
        return about | _score_query(study, store, executor)
    if not _unchanged(study, arrival):
        return about | {"status": "left"}
    with (
        suppress(_Vanished),
        _snapshot(study, arrival) as copy,
        store.lock((digest := storage.digest(copy))[:3]) as acquired,
    ):
        if not acquired or not _unchanged(study, arrival):
            return about | {"status": "left"}
        result = _score_once(study, store, copy, digest, executor)
        # A folder is never removed, since it may hold hidden files that were not copied.
        if result["status"] != "rejected" or copy.is_dir():
            store.add(about | {"input_hash": digest}, "seen", arrival.state, source=copy)
        elif _unchanged(study, arrival):
            storage.remove(storage.join(study.operations.inbox, arrival.name))
        return about | result
    return about | {"status": "left"}


def _score_query(study: Study, store: Store, executor: Executor | None) -> dict[str, Any]:
    with store.lock("query") as acquired:  # two runs with different snapshots would both find the same people due
        if not acquired:
            return {"status": "left"}
        finished = _finish_pending(study, store, executor)
        with snapshots.snapshot(study.operations.inbox) as copy:
            if not parquet.read_metadata(copy).num_rows:
                return finished or {"status": "empty"}
            if (digest := due.keep_due(store, copy, study.id)) is None or store.read("seen", digest):
                return finished or {"status": "unchanged"}
            with storage.atomic_file(store.path(PENDING, digest, copy.name), source=copy) as unfinished:
                shutil.copyfile(copy, unfinished)
            return _score_rows(study, store, copy, digest, executor)


def _finish_pending(study: Study, store: Store, executor: Executor | None) -> dict[str, Any] | None:
    """Record as scored the query rows of any run that crashed after delivery, as the query may not give them again."""
    result = None
    for digest in storage.names_in(store.path(PENDING)):
        claim = store.read("claims", f"{digest}.json")
        rows = store.path(PENDING, digest, snapshots.NAME)
        if claim and storage.exists(rows) and delivery.is_done(study, claim):
            with storage.snapshot(rows) as copy:
                result = _score_rows(study, store, copy, digest, executor)
        storage.remove(store.path(PENDING, digest))
    return result


def _score_rows(study: Study, store: Store, copy: Path, digest: str, executor: Executor | None) -> dict[str, Any]:
    result = _score_once(study, store, copy, digest, executor)
    store.add({"file": copy.name, "input_hash": digest}, "seen", digest, source=copy)
    storage.remove(store.path(PENDING, digest))
    return result


def _score_once(study: Study, store: Store, copy: Path, digest: str, executor: Executor | None) -> dict[str, Any]:
    if store.read("scored", f"{digest}.json"):
        return {"status": "repeat"}
    return _score(study, store, copy, _claim(study, store, copy, digest), executor)


def _claim(study: Study, store: Store, copy: Path, digest: str) -> dict[str, Any]:
    request = replace(study.request, explore=study.operations.explore, seed=study.settings.seed)
    terms = {"request": asdict(request) | asdict(study.policy), "reading": asdict(study.reading), "language": LANGUAGE}
    if (claim := store.read("claims", f"{digest}.json")) and _has_lapsed(claim, terms, study, store):
        storage.remove(store.path("decisions", claim["output"]))
        storage.remove(store.path("claims", f"{digest}.json"))
    while (claim := store.read("claims", f"{digest}.json")) is None:
        bundle = store.current()
        if objection := objection_of_study(store.load(bundle), study):
            raise SetupError(f"The study no longer allows the current bundle {bundle}: {objection}. Run ccn retrain.")
        proposed = terms | {
            "bundle": bundle,
            "file": copy.name,
            "input_hash": digest,
            "cohort": f"{digest[:12]}-{copy.name}",
            "output": f"{copy.stem}-{digest[:12]}{delivery.ending(study)}",
        }
        store.add(proposed, "claims", f"{digest}.json", source=copy)
    return claim


def _has_lapsed(claim: dict[str, Any], terms: dict[str, Any], study: Study, store: Store) -> bool:
    """Return whether a change to the study voids a claim. A delivered one never lapses: it may have been acted on."""
    if delivery.is_done(study, claim):
        return False
    if not claim["output"].endswith(delivery.ending(study)):
        return True
    has_changed = storage.fingerprint({name: claim.get(name) for name in terms}) != storage.fingerprint(terms)
    return has_changed or bool(objection_of_study(store.load(claim["bundle"]), study))


def _score(study: Study, store: Store, copy: Path, claim: dict[str, Any], executor: Executor | None) -> dict[str, Any]:
    record = f"{claim['input_hash']}.json"
    decisions = store.path("decisions", claim["output"])
    spec = None
    try:
        with storage.connection_errors():
            spec = ScoringSpec.of(store, claim)
            counts = spec.score(copy, decisions, executor)
    except OSError:
        raise
    except Exception as error:
        # No run can finish this claim. Without it, the next one takes the study and the bundle as they are by then.
        if not storage.exists(decisions):
            storage.remove(store.path("claims", record))
        if not (spec and isinstance(error, InputError) and _is_at_fault(copy, error, spec, study)):
            raise
        storage.copy(copy, store.path("rejected", claim["cohort"]))
        storage.write_text(store.path("rejected", f"{claim['cohort']}.reason.txt"), f"{error.detail}\n", source=copy)
        return {"status": "rejected", "reason": error.public}
    with storage.fetched(decisions) as scores:
        delivery.deliver(study, claim, scores, source=copy)
    storage.copy(copy, store.path("cohorts", claim["cohort"]))
    hashes = {
        "bundle_hash": spec.bundle.manifest["hash"],
        "utility_hash": storage.fingerprint(spec.bundle.scoring(spec.request, 0).goal.describe()),
        "terms_hash": spec.hash,
    }
    first = store.add(claim | hashes | counts, "scored", record, source=copy)
    return {
        "status": "scored" if first else "repeat",
        "bundle": claim["bundle"],
        "policy": str(spec.bundle.policy),
    } | counts


def _is_at_fault(cohort: Path, error: InputError, spec: ScoringSpec, study: Study) -> bool:
    """Return whether the cohort file, and not the study's configuration, is to blame for a scoring error.

    A mistake in a utility or a rule gives the same error as a file that lacks a column. So a file is blamed only if
    another table succeeds where it failed.
    """
    if isinstance(error, SetupError):
        return False
    if not spec.can_read_covariates(cohort):
        return not snapshots.is_there(study.table) or spec.can_read_covariates(study.table)
    scored = Store(study.operations.store).records("scored")
    return spec.hash in {record.get("terms_hash") for record in scored} or spec.can_score(study.table)


class _Vanished(Exception):
    """Raised when another run removed an inbox file before this run could copy it."""


@contextmanager
def _snapshot(study: Study, arrival: Arrival) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            copy = stack.enter_context(storage.snapshot(storage.join(study.operations.inbox, arrival.name)))
        except FileNotFoundError:
            raise _Vanished from None
        yield copy.rename(copy.with_name(arrival.plain_name))


def _listing(study: Study, only: str | None = None) -> Iterator[tuple[Arrival, float]]:
    fs, folder = storage.filesystem(study.operations.inbox)
    for name in [only] if only else storage.names_in(study.operations.inbox):
        if name.startswith("~$") or name.lower().endswith(_UNFINISHED):
            continue
        try:
            info = fs.info(f"{folder}/{name}")
            files = [info] if info["type"] == "file" else _parts(fs, info)
            times = [
                each["mtime"] if isinstance(each.get("mtime"), float) else fs.modified(each["name"]).timestamp()
                for each in files
            ]
        except OSError as error:
            if isinstance(error, FileNotFoundError) or error.errno == errno.ELOOP:  # gone, or a link to nothing
                continue
            raise
        marks = [(each["size"], at, each.get("ETag"), each.get("ino")) for each, at in zip(files, times, strict=True)]
        if marks:
            yield Arrival(name, storage.fingerprint(name, *chain(*marks))), max(times)


def _parts(fs: Any, entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the files in a folder of Parquet parts, or [] if it is still being written or has no Parquet file."""
    listed = fs.find(entry["name"], detail=True) if entry["type"] == "directory" else {}
    names = [name.removeprefix(entry["name"]).lower() for name in listed]
    is_unfinished = any(name.endswith(_UNFINISHED) or "/_temporary/" in name for name in names)
    if is_unfinished or not any(name.endswith(PARQUET) for name in names):
        return []
    return [listed[name] for name in sorted(listed) if listed[name]["type"] == "file"]


def _unchanged(study: Study, arrival: Arrival) -> bool:
    return any(listed == arrival for listed, _ in _listing(study, arrival.name))
