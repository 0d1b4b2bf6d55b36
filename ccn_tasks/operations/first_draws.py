"""Reproducing the exploration draws of release 0.1.0, which hashed ids differently and stored no decisions."""

from dataclasses import replace

from ccn_tasks.bundle.scorer import Bundle
from ccn_tasks.data.study import splits
from ccn_tasks.decision.request import Request
from ccn_tasks.decision.scores import Scoring


class FirstDraws(Bundle):
    """A copy of a bundle that hashes ids as release 0.1.0 did, to reproduce that release's randomised decisions."""

    def __init__(self, bundle: Bundle) -> None:
        vars(self).update(vars(bundle))

    def scoring(self, request: Request, rows: int) -> Scoring:
        return replace(super().scoring(request, rows), id_keys=splits.label_keys)
