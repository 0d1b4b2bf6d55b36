"""Rows that a model never saw, a block at a time, with the model's distributions for them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.engines import batch
from ccn_tasks.decision.expressions.columns import Columns, levels_of
from ccn_tasks.decision.goal import Goal, Prospects
from ccn_tasks.designs.responses.choosing import response_of
from ccn_tasks.designs.responses.observation import Observation, Spread
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Predictor


@dataclass(frozen=True)
class Judging:
    """A set of held-out rows, with the goal, observed outcomes and CDF grid that all its blocks share."""

    test: Sample
    observation: Observation
    eps: float  # the half-width of the log score's window
    goal: Goal
    grid: np.ndarray  # the outcomes at which CDFs are kept

    def blocks(self, model: Predictor, dose: np.ndarray | None = None) -> Iterator["Block"]:
        """Yield the model's predictions a block of rows at a time. With `dose`, every arm is at the row's own dose."""
        test = self.test
        rng = np.random.default_rng(test.key[:1].tolist())
        personal = Columns(test.personal, levels={**levels_of(model.encoder), **test.levels})
        for outcomes, columns, supported in batch.blocks(model, model.encoder.cells(test.covariates), personal, dose):
            for rows, judged in response_of(test).judged(outcomes, test):
                yield Block(self, judged, columns.part(rows), supported[:, rows], rng)


@dataclass(frozen=True)
class Block:
    """A block of held-out rows and their predictions, with shared results cached. Every array has rows last."""

    judging: Judging
    outcomes: list[Distribution]  # under each arm
    columns: Columns
    supported: np.ndarray  # under each arm
    rng: np.random.Generator

    @property
    def goal(self) -> Goal:
        return self.judging.goal

    @cached_property
    def rows(self) -> np.ndarray:
        """Return the positions of the block's rows among the held-out rows."""
        return np.asarray(self.columns.positions)

    @cached_property
    def arm(self) -> np.ndarray:
        return self.judging.test.arm[self.rows]

    @cached_property
    def observation(self) -> Observation:
        return self.judging.observation[self.rows]

    @cached_property
    def means(self) -> np.ndarray:
        return np.stack([outcome.mean() for outcome in self.outcomes])

    @cached_property
    def cdfs(self) -> np.ndarray:
        """Return each arm's predicted CDF on the grid, as (arms, grid, rows)."""
        return np.stack([outcome.cdf(self.judging.grid[:, None]) for outcome in self.outcomes]).astype(np.float32)

    @cached_property
    def prospects(self) -> Prospects:
        """Return each arm's expected utility and cost. Non-finite ones become 0, as no policy gives a closed arm."""
        return Prospects(
            *(np.nan_to_num(each, posinf=0, neginf=0) for each in self.goal.prospects(self.outcomes, self.columns))
        )

    @cached_property
    def seen(self) -> Spread:
        """Return each row's observed first outcome as weighted values, of which a censored time has several."""
        arm = self.arm
        by_arm = [self.observation[arm == at].spread(self.outcomes[at][arm == at]) for at in np.unique(arm)]
        order = np.argsort(np.argsort(arm, kind="stable"))
        return Spread(*(np.hstack(parts)[:, order] for parts in zip(*by_arm, strict=True)))

    @cached_property
    def values(self) -> dict[int, np.ndarray]:
        """Return every observed outcome by its position, each broadcast to the shape of `seen.values`."""
        outcomes = self.judging.test.outcomes
        values = {at: np.broadcast_to(each[self.rows], self.seen.values.shape) for at, each in outcomes.items()}
        return values | {0: self.seen.values}

    @cached_property
    def observed(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the realised utility and cost at the observed outcomes, under each row's own arm."""
        return self.goal.observed(self.outcomes, self.arm, self.values, self.columns)
