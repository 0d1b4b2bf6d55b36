"""Running Great Expectations, and writing its Data Docs."""

import logging
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ccn_tasks import scratch, storage
from ccn_tasks.data.validation.findings import MOST_REPORTED
from ccn_tasks.data.validation.rules import BadSuite, SuiteRule
from ccn_tasks.storage import Location

_LOCK = threading.Lock()  # Great Expectations keeps its context in a global


class RuleGroup(NamedTuple):
    """A named group of rules and the table to run them on, which is already filtered by any row condition."""

    name: str
    rules: Sequence[SuiteRule]
    table: pd.DataFrame


def run(checks: Sequence[RuleGroup], report: Path | None = None, source: Location | None = None) -> list[list[Any]]:
    """Run the checks with Great Expectations, and return a list of results for each.

    If `report` is given, Data Docs are written in that local folder, with no wider permissions than `source`.
    """
    if not checks:
        return []
    with _LOCK, warnings.catch_warnings(action="ignore"), scratch.folder() as unused:
        docs = report / "data_docs" if report else unused
        context = _context(docs)
        rows = context.data_sources.add_pandas("table").add_dataframe_asset("rows")
        batch = rows.add_batch_definition_whole_dataframe("all")
        results = [_validate(context, batch, check) for check in checks]
        if report:
            docs.mkdir(parents=True, exist_ok=True)
            storage.restrict(docs, source)  # restrict the folder before any data is written to it
            _disarm(context)
            context.build_data_docs()
            _keep_local(docs)
            storage.restrict(docs, source)
    return results


def _context(docs: Path) -> Any:
    import great_expectations as gx
    from great_expectations.data_context.types import base

    logging.getLogger("great_expectations").setLevel(logging.CRITICAL)
    backend = {"class_name": "TupleFilesystemStoreBackend", "base_directory": str(docs.absolute())}
    site: Any = {"class_name": "SiteBuilder", "show_how_to_buttons": False, "store_backend": backend}
    config = base.DataContextConfig(
        store_backend_defaults=base.InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
        data_docs_sites={"local": site},
        analytics_enabled=False,
        progress_bars=base.ProgressBarsConfig(globally=False),
    )
    return gx.get_context(config, mode="ephemeral")


def _validate(context: Any, batch: Any, check: RuleGroup) -> list[Any]:
    import great_expectations as gx
    from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

    try:
        # Given plain dictionaries, a suite passes over the ones that it cannot read.
        parsed = [ExpectationConfiguration(**_configuration(rule)).to_domain_obj() for rule in check.rules]
        suite = context.suites.add(gx.ExpectationSuite(check.name, parsed))
    except Exception as error:  # Great Expectations raises many kinds for a malformed expectation
        raise BadSuite(f"The suite is not valid: {error}") from None
    definition = context.validation_definitions.add(gx.ValidationDefinition(name=check.name, data=batch, suite=suite))
    detail = {"result_format": "SUMMARY", "partial_unexpected_count": MOST_REPORTED}
    return list(definition.run(batch_parameters={"dataframe": check.table}, result_format=detail).results)


def _configuration(rule: SuiteRule) -> dict[str, Any]:
    notes = {"notes": f"For the rows where {rule.condition}"} if rule.condition else {}
    # A suite that Great Expectations saved has ids, which a new context refuses.
    return {name: value for name, value in rule.stored.items() if name != "id"} | {"kwargs": rule.kwargs} | notes


def _disarm(context: Any) -> None:
    """Replace "<" in the stored suites and results with a look-alike, since Data Docs do not escape HTML."""
    for store in (context.expectations_store, context.validation_results_store):
        backend = store.store_backend
        for key in backend.list_keys():
            backend.set(key, backend.get(key).replace("<", "\uff1c"))


def _keep_local(docs: Path) -> None:
    """Add a Content-Security-Policy to each Data Docs page, so that it loads nothing from other hosts."""
    policy = (
        "default-src 'none'; style-src 'self' file: 'unsafe-inline'; img-src 'self' file: data:; form-action 'none'"
    )
    tag = f'<head><meta http-equiv="Content-Security-Policy" content="{policy}">'
    for page in docs.rglob("*.html"):
        if tag not in (text := page.read_text("utf-8")):
            page.write_text(text.replace("<head>", tag, 1), "utf-8")
