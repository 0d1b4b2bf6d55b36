"""Prefect blocks, registered through the `prefect.collections` entry point."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from prefect.blocks.core import Block
from pydantic import Field

if TYPE_CHECKING:  # Prefect imports this module whenever it starts, so it has to be light
    from ccn_tasks.operations.store import Store
    from ccn_tasks.study import Study


class StudyFile(Block):
    """A Prefect block that holds the location of a ccn-tasks study file. Flows take it as `block:NAME`."""

    _block_type_name = "CCN Study"
    _block_type_slug = "ccn-study"

    location: str = Field(description="The study file, as an absolute path or an fsspec URL.")

    def read(self) -> "Study":
        """Read and check the study file."""
        from ccn_tasks.study import read_study

        return read_study(self.location)


class BundleStore(Block):
    """A Prefect block that holds the location of a store of ccn-tasks bundles, one of which is current."""

    _block_type_name = "CCN Bundle Store"
    _block_type_slug = "ccn-bundle-store"

    location: str = Field(description="The store, as an absolute path or an fsspec URL.")

    def open(self) -> "Store":
        """Return the `Store` at this location, which holds the bundles and their history."""
        from ccn_tasks.operations.store import Store

        return Store(self.location)

    def current(self) -> str:
        """Return the path or URL of the store's current bundle."""
        store = self.open()
        return store.path("bundles", store.current())


def read_secret(name: str) -> str:
    """Return the value of the Prefect Secret block with this name. A database's URL refers to it as `block:NAME`."""
    from prefect.blocks.system import Secret
    from prefect.context import FlowRunContext

    from ccn_tasks.errors import SetupError, quote
    from ccn_tasks.pipeline.server import in_place_of_the_temporary_server, prefect_api

    with in_place_of_the_temporary_server(), nullcontext() if FlowRunContext.get() else prefect_api():
        try:
            block: Any = Secret.load(name, _sync=True)  # type: ignore[call-arg]
        except ValueError:
            raise SetupError(
                f"The password must be in a Prefect Secret block, but none is named {quote(name)}."
            ) from None
    return str(block.get())
