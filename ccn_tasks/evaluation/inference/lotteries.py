"""Untargeted policies, which ignore the covariates: one arm for everyone, or a budget spent at random."""

from itertools import product

import numpy as np

from ccn_tasks.evaluation.inference.policy import Lottery, along


def affordable(treat_all: np.ndarray, costs: np.ndarray, open: np.ndarray, cap: float | None) -> list[Lottery]:
    """Return the untargeted policies that cost at most `cap` and could be best: the corners of a linear programme.

    A corner is one treat-all policy, or a draw between two that spends the cap exactly. The arrays are (arms, rows).
    """
    options = [Lottery(arms, arms, 1.0, arm) for arm, arms in enumerate(treat_all)]
    if cap is None:
        return options
    cheapest = np.where(open, costs, np.inf).argmin(0)
    spends = [along(costs, arms).sum() for arms in treat_all]
    if (least := along(costs, cheapest).sum()) < min(spends) * (1 - 1e-9):
        options.append(Lottery(cheapest, cheapest, 0.0, int(np.bincount(cheapest).argmax())))
        spends.append(least)
    within = [at for at, spend in enumerate(spends) if spend <= cap * (1 + 1e-9)]
    beyond = [at for at in range(len(spends)) if at not in within]
    corners = [options[at] for at in within]
    for cheap, dear in product(within, beyond):
        if (share := (cap - spends[cheap]) / (spends[dear] - spends[cheap])) > 0:
            corners.append(Lottery(options[dear].won, options[cheap].won, share, options[dear].arm))
    return corners
