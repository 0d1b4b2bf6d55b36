"""Exploring as release 0.1.0 did, which hashed ids in another way. Its stores kept no copy of their decisions."""

from dataclasses import replace

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.study import splits
from ccn_tasks.decision.request import Request
from ccn_tasks.decision.scores import Scoring


class FirstDraws(Bundle):
    """The same bundle, with those draws."""

    def __init__(self, bundle: Bundle) -> None:
        vars(self).update(vars(bundle))

    def scoring(self, request: Request, rows: int) -> Scoring:
        return replace(super().scoring(request, rows), id_keys=splits.label_keys)
