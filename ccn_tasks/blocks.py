"""Prefect blocks, registered through the `prefect.collections` entry point."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from prefect.blocks.core import Block
from pydantic import Field

if TYPE_CHECKING:  # Prefect imports this module whenever it starts, so it has to be light
    from ccn_tasks.operations.store import Store
    from ccn_tasks.study import Study


class StudyFile(Block):
    """A ccn-tasks study. Flows take it as `block:NAME`."""

    _block_type_name = "CCN Study"
    _block_type_slug = "ccn-study"

    location: str = Field(description="The study file, as an absolute path or an fsspec URL.")

    def read(self) -> "Study":
        """Read and check the study file."""
        from ccn_tasks.study import read_study

        return read_study(self.location)


class BundleStore(Block):
    """A store of ccn-tasks bundles, one of which is current."""

    _block_type_name = "CCN Bundle Store"
    _block_type_slug = "ccn-bundle-store"

    location: str = Field(description="The store, as an absolute path or an fsspec URL.")

    def open(self) -> "Store":
        """The store, with its bundles and their history."""
        from ccn_tasks.operations.store import Store

        return Store(self.location)

    def current(self) -> str:
        """Where the current bundle is."""
        store = self.open()
        return store.path("bundles", store.current())


def read_secret(name: str) -> str:
    """The value of one of Prefect's Secret blocks, which a database's URL names as `block:NAME`."""
    from prefect.blocks.system import Secret
    from prefect.context import FlowRunContext

    from ccn_tasks.errors import SetupError, quote
    from ccn_tasks.pipeline.server import in_place_of_the_temporary_server, prefect_api

    with in_place_of_the_temporary_server(), nullcontext() if FlowRunContext.get() else prefect_api():
        try:
            block: Any = Secret.load(name, _sync=True)  # type: ignore[call-arg]
        except ValueError:
            raise SetupError(f"The password must be in a Secret block, but none is named {quote(name)}.") from None
    return str(block.get())
