"""A study's bundles, and which one is current.

The current bundle is named by the last entry of a numbered history, and an entry is created only if its number is
free, so a switch is atomic even between machines. No record is ever changed. The current bundle's policy is a copy of
the study's, which follows the study file.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from ccn_tasks import storage
from ccn_tasks.bundle import scorer
from ccn_tasks.bundle.manifest import MANIFEST, sha256
from ccn_tasks.bundle.policy_file import POLICY
from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.errors import InputError, SetupError, listing, quote
from ccn_tasks.storage import Location

if TYPE_CHECKING:
    from ccn_tasks.study import Study

FORMAT = 1
ORIGIN = "origin.json"  # where the policy was copied from
REPORTS = "reports"  # a folder, with the evaluation of each bundle
PROMOTE = "promote"  # the action of a retraining; every other entry of the history is somebody's rollback


class Store:
    """A folder or fsspec URL that holds a study's bundles, their history, and a record of each scored cohort."""

    def __init__(self, location: Location) -> None:
        self.location = str(location)
        self._loaded: dict[str, Bundle] = {}  # many cohorts share a bundle

    def path(self, *names: str) -> str:
        """Return the location of a path inside the store."""
        return storage.join(self.location, *names)

    def read(self, *names: str) -> dict[str, Any] | None:
        """Return the JSON record at a path inside the store, or None if there is none."""
        try:
            record = storage.read_json(self.path(*names))
        except FileNotFoundError:
            return None
        if record["format_version"] > FORMAT:
            raise SetupError(f"The store {quote(self.location)} has records of a newer format. Upgrade ccn-tasks.")
        return record

    def add(self, record: dict[str, Any], *names: str, source: Location | None = None) -> bool:
        """Write a timestamped record unless one exists, and return whether it did. It is as private as `source`."""
        stamped = {"format_version": FORMAT, "time": datetime.now(UTC).isoformat(timespec="microseconds")} | record
        try:
            storage.write_json(self.path(*names), stamped, exclusive=True, source=source)
        except FileExistsError:
            return False
        return True

    def records(self, folder: str) -> list[dict[str, Any]]:
        """Return all the records in one of the store's folders, in the order of their file names."""
        return [record for name in storage.names_in(self.path(folder)) if (record := self.read(folder, name))]

    def head(self) -> dict[str, Any] | None:
        """Return the history's last entry, or None. Its `stack` lists the bundles that rollbacks would return to."""
        names = storage.names_in(self.path("history"))
        return self.read("history", names[-1]) if names else None

    def current(self) -> str:
        """Return the name of the current bundle, which scores cohorts. Raise SetupError if there is none."""
        if (head := self.head()) is None:
            raise SetupError(f"The store {quote(self.location)} has no current bundle. Run the retraining first.")
        return head["bundle"]

    def load(self, name: str | None = None) -> Bundle:
        """Load the bundle with this name, or by default the current one."""
        if (name := name or self.current()) not in self._loaded:
            self._loaded[name] = scorer.load(self.path("bundles", name))
        return self._loaded[name]

    def keep_policy(self, study: "Study") -> None:
        """Overwrite the current bundle's policy with the study's, and record which study file it came from."""
        if (head := self.head()) is None:
            return
        policy = storage.to_json(study.policy.to_json())
        self._write_policy(head["bundle"], policy)
        origin = {
            "format_version": FORMAT,
            "study": None,
            "study_hash": study.file_hash,
            "hash": sha256(policy.encode()),
        }
        if file := study.file and storage.local_path(study.file):  # a URL may hold a password
            folder = storage.local_path(self.location)
            origin["study"] = (
                os.path.relpath(file.parent.resolve() / file.name, folder.resolve()) if folder else str(file)
            )
        if self.read(ORIGIN) != origin:
            storage.write_json(self.path(ORIGIN), origin, source=self.path("bundles", head["bundle"]))

    def live(self) -> Bundle:
        """Return the current bundle with the study file's policy, or with its own copy if that file is unreadable."""
        name = self.current()
        bundle = self.load(name)
        origin = self.read(ORIGIN)
        if not origin or not origin["study"]:
            return bundle
        folder = storage.local_path(self.location)
        file = Path(os.path.normpath((folder or Path()).resolve() / origin["study"]))
        if not os.access(file, os.R_OK):
            return bundle
        copy = self._read_policy(name) or ""
        if (storage.digest(file), sha256(copy.encode())) == (origin["study_hash"], origin["hash"]):
            return bundle
        from ccn_tasks.study import read_study  # which is slow to import, and not in the light install

        study = read_study(file)
        return bundle.following(study.policy) if self._is_at(study.operations.store) else bundle

    def promote(self, name: str, after: dict[str, Any] | None, action: str = PROMOTE) -> None:
        """Make a bundle current. Raise InputError if `after` is not the history's last entry any more."""
        self._switch([*(after["stack"] if after else []), name], after, action)

    def roll_back(self, to: str | None = None) -> str:
        """Make the previous bundle current, or the stored bundle named `to`, and return its name."""
        head = self.head()
        if to is not None:
            if to not in (kept := storage.names_in(self.path("bundles"))):
                raise InputError(f"The store has no bundle {quote(to)}. It has {listing(kept)}.")
            self.promote(to, head, "choose")
        elif head is None or len(head["stack"]) < 2:
            raise InputError(f"The store {quote(self.location)} has no earlier bundle to roll back to.")
        else:
            self._switch(head["stack"][:-1], head, "roll back")
        return self.current()

    def local_folder(self) -> Path:
        """Return the folder for locks and unfinished work: the store if it is local, else one in the user's cache."""
        if folder := storage.local_path(self.location):
            return folder
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = cache / "ccn-tasks" / storage.fingerprint(self.location)[:16]
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    @contextmanager
    def lock(self, name: str) -> Iterator[bool]:
        """Try a lock without waiting, and yield whether it was acquired. It only saves repeated work on one machine.

        Safety between writers comes from `add`.
        """
        folder = self.local_folder() / ".locks"
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / name, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            yield False
            return
        try:
            yield True
        finally:
            lock.release()

    def _is_at(self, location: str) -> bool:
        here = storage.local_path(self.location)
        there = storage.local_path(location)
        return here.resolve() == there.resolve() if here and there else storage.join(location) == self.path()

    def _read_policy(self, name: str) -> str | None:
        with suppress(FileNotFoundError):
            return storage.read_bytes(self.path("bundles", name, POLICY)).decode(errors="replace")
        return None

    def _write_policy(self, name: str, policy: str) -> None:
        if self._read_policy(name) != policy:
            storage.write_text(self.path("bundles", name, POLICY), policy, source=self.path("bundles", name, MANIFEST))
            self._loaded.pop(name, None)

    def _switch(self, stack: list[str], after: dict[str, Any] | None, action: str) -> None:
        self.load(stack[-1])
        if after and (policy := self._read_policy(after["bundle"])):  # a switch changes the model, and not the policy
            self._write_policy(stack[-1], policy)
        number = after["number"] + 1 if after else 1
        entry = {"number": number, "action": action, "bundle": stack[-1], "stack": stack}
        if not self.add(entry, "history", f"{number:08}.json", source=self.path("bundles", stack[-1])):
            raise InputError("The current bundle changed while this run was deciding. Run it again.")


def is_store(location: Location) -> bool:
    """Return whether a location is a store of bundles, as opposed to a single bundle."""
    return storage.exists(storage.join(location, "history"))


def load(bundle: Location) -> Bundle:
    """Open a bundle, or a store's current one, with its policy. The location is a folder or an fsspec URL.

    Every graph is checked against its hash, and no code is run. Here `folder` is where `export` or `ccn fit` wrote a
    model of what customers spend:

    >>> bundle = load(folder)
    >>> bundle.decide(people)[["id", "decision"]]
      id decision
    0  a  control
    1  b  control
    2  c   E-Mail
    3  d   E-Mail
    """
    return Store(bundle).live() if is_store(bundle) else scorer.load(bundle)
