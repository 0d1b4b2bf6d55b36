"""What the commands share: reading options, and printing."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from ccn_tasks import storage

if TYPE_CHECKING:
    pass


def picked(options: Namespace, kind: type) -> dict[str, Any]:
    """The options that were given, of those that are fields of a dataclass."""
    return {field.name: value for field in fields(kind) if (value := getattr(options, field.name, None)) is not None}


def describe(notes: dict[str, Any], covariates: list[str]) -> None:
    left = notes["left_out"]
    if left["no_treatment"] or left["zero_weight"] or any(left["no_outcome"].values()):
        by_arm = ", ".join(f"{arm}: {count:,}" for arm, count in left["no_outcome"].items())
        weightless = f", {left['zero_weight']:,} with no weight" if left["zero_weight"] else ""
        print(
            f"Left out: {left['no_treatment']:,} with no treatment, "
            f"{sum(left['no_outcome'].values()):,} with no outcome ({by_arm}){weightless}"
        )
    if notes["unused"]:
        print("Not used:", ", ".join(f"{name} ({why})" for name, why in notes["unused"].items()))
    print("Covariates:", ", ".join(covariates), flush=True)


@contextmanager
def progress_bar(what: str, unit: str) -> Iterator[Any]:
    """A counter on stderr. Work that ends within a second shows none, and does not pay for importing one."""
    start, done, bar = time.monotonic(), 0, None

    def advance(count: int) -> None:
        nonlocal done, bar
        done += count
        if bar is not None:
            bar.update(count)
        elif time.monotonic() > start + 1:
            from tqdm import tqdm

            pause = 0.2 if sys.stderr.isatty() else 5
            bar = stack.enter_context(
                tqdm(desc=what, unit=f" {unit}", unit_scale=True, initial=done, mininterval=pause)
            )

    with ExitStack() as stack:
        yield advance


def print_table(rows: list[dict[str, Any]]) -> None:
    import pandas as pd

    print(pd.DataFrame(rows).to_string(index=False) if rows else "Nothing yet.")


def is_store(location: str) -> bool:
    return storage.exists(storage.join(location, "history"))
