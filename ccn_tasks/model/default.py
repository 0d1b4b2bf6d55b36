"""Training the default architecture. Held-out rows choose whether its sparse networks stand on a wide baseline."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model import baseline
from ccn_tasks.model.ensemble import Ensemble, calibrate, train_ensemble
from ccn_tasks.model.judge import Judge
from ccn_tasks.model.layers import Ranks
from ccn_tasks.model.mixtures import Family, body_moments
from ccn_tasks.model.monotone import Baseline, Monotone
from ccn_tasks.model.recipes.blank import Task
from ccn_tasks.model.representation import Represented
from ccn_tasks.model.stacking import WILD, Stack, mean_error
from ccn_tasks.model.tensors import TORCH, in_numpy, tensor
from ccn_tasks.model.training import Run
from ccn_tasks.model.wide import as_baseline, told, wide_law
from ccn_tasks.outcome.law import Law
from ccn_tasks.regression.censored import mean_beyond
from ccn_tasks.regression.pilots import Pilots
from ccn_tasks.regression.rows import Rows
from ccn_tasks.regression.targets import Target
from ccn_tasks.regression.threads import side_by_side

JUDGED_ROWS = 25_000
WIDE_ROWS, LEAST_WIDE_ROWS = (
    2500,
    150,
)  # from the first a baseline is always tried, and from the second if trees do well
# Trees must beat the sparse networks, or come this near where little is left, since that is then mostly not noise.
TREES_NEAR, NOISELESS = 1.5, 0.02
CLEARLY = 0.92  # times the pilots' error: a baseline below this is used without training the sparse networks alone
BASELINE_NEAR = 0.02  # nats a row: a baseline further behind than this is given up
QUICK_STEPS = 10
SPREADS = 4.0  # the term search counts no row as more than this many times as sure as the typical one


@dataclass(frozen=True)
class Default:
    """`rows.e` holds the propensities. `numeric` marks the features that do not come from a category."""

    rows: Rows
    run: Run
    family: Family  # to predict with
    target: Target
    numeric: np.ndarray
    per_arm: bool
    adjusted: bool  # FCCN
    make_up: Callable[[int], Represented]  # gives a number of rows like new ones

    def train(self) -> tuple[Monotone, Stack]:
        if len(self.rows) >= WIDE_ROWS and self._baseline_wins_clearly():
            jobs: list[Callable[[], Any]] = [self._on_baseline, lambda: self._baseline]
            task, ensemble = side_by_side(jobs)[0]
        else:
            task, ensemble = self._alone_unless_beaten()
        assert self.rows.e is not None
        calibration = calibrate(ensemble, task, self.rows.e)
        if task.stacked and self.family.support.body:
            few = self.rows[: baseline.CHECKED_ROWS]
            ratio = baseline.variance_ratio(self._baseline.wide, self._members, self.run.family, few)
            calibration = replace(
                calibration, stretch=calibration.stretch * ratio**0.5, added=calibration.added * ratio
            )
        networks = tuple(ensemble.stack.networks.values())
        return Monotone(
            ensemble.family, self._baseline if task.stacked else None, networks, calibration
        ), ensemble.stack

    def _alone_unless_beaten(self) -> tuple[Task, Ensemble]:
        plain, rows = self._task(self._pilots), self._pilots.rows
        alone = train_ensemble(plain, self.rows, self.family)
        if alone.stack.level.any():  # a baseline would be shared by every arm
            return plain, alone
        if len(self.rows) < WIDE_ROWS and not self._trees_do_well(alone.held):
            return plain, alone
        judge = Judge.of([alone.held, base := self._base_law()], rows, self.run.seed)
        if judge.loss(base) > judge.loss(alone.held) + BASELINE_NEAR * rows.weight.sum():
            return plain, alone
        task, stacked = self._on_baseline()
        better = judge.loss(stacked.held) < judge.loss(alone.held)
        sound = mean_error(stacked.held, rows) <= WILD * mean_error(alone.held, rows)
        return (task, stacked) if better and sound else (plain, alone)

    def _baseline_wins_clearly(self) -> bool:
        guess = self._guess(self._base_law())
        return self.target.located and self._pilots.outdone(guess, CLEARLY, seed=self.run.seed, steps=QUICK_STEPS)

    def _trees_do_well(self, held: Law) -> bool:
        pilots = self._pilots
        # Trees would win just by learning how the censored times were guessed.
        if len(self.rows) < LEAST_WIDE_ROWS or self.rows.censored is not None:
            return False
        error = pilots.error(self._guess(held))
        near = TREES_NEAR if error < NOISELESS * pilots.error(np.median(pilots.target)) else 1.0
        return pilots.error(pilots.trees.scores[:, 0]) < near * error

    def _on_baseline(self) -> tuple[Task, Ensemble]:
        rows, base = self._stacked[0], self._base_law()
        judged, spread, noise = rows.head(JUDGED_ROWS), None, 1.0
        if self.target.located:
            spread = body_moments(base)[1][0, 0].sqrt().numpy()
            noise = float(np.median(spread))
            spread = np.maximum(spread / noise, 1 / SPREADS)
        # The baseline's own effects are noisy, and a greedy search that began with them would stop there.
        searched = rows.x.shape[1] - told(self.run.family) * (rows.arms - 1)
        assert judged.base is not None
        mixed = wide_law(TORCH, self.run.family, tensor(judged.base.T)[None])
        pilots = Pilots(
            judged, self._residuals(judged, mixed), located=self.target.located, spread=spread, searched=searched
        )
        task = replace(self._task(pilots), noise=min(1.0, 2 * noise))
        return task, train_ensemble(task, rows, self.family)

    def _residuals(self, rows: Rows, law: Law) -> np.ndarray:
        """What a law leaves of the pilots' target, with its own guess at each censored time."""
        left = self.target(rows.y) - self._guess(law)
        if rows.censored is None or not self.target.located:
            return left
        centre, variance = (part[0, 0].double().numpy() for part in body_moments(law))
        beyond = mean_beyond(self.target(rows.censored) - centre, 0.0, np.sqrt(variance))
        return np.where(np.isnan(rows.censored), left, beyond)

    def _task(self, pilots: Pilots) -> Task:
        return Task(pilots, self.run, self.per_arm, float(self.rows.weight.sum() * (1 - 1 / self.rows.folds)))

    def _guess(self, law: Law) -> np.ndarray:
        """What a single member's law expects of the pilots' target."""
        if self.target.located:
            return body_moments(law)[0][0, 0].numpy()
        return self.target.expected(in_numpy(law).cdf(self.target.grid[:-1, None]))

    def _base_law(self) -> Law:
        """For each of the pilots' rows, under its arm and the member that never saw it."""
        rows = replace(self.rows, base=self._held_out[self.rows.arm, :, np.arange(len(self.rows))]).head(JUDGED_ROWS)
        assert rows.base is not None
        return wide_law(TORCH, self.run.family, tensor(rows.base.T)[None])

    @cached_property
    def _pilots(self) -> Pilots:
        rows = self.rows.head(JUDGED_ROWS)
        return Pilots(rows, self.target(rows.y), located=self.target.located)

    @cached_property
    def _members(self) -> baseline.Members:
        return baseline.train_members(self.rows, self.run, self.numeric, lambda: self._pilots.trees.relevance)

    @cached_property
    def _baseline(self) -> Baseline:
        wide = baseline.follow(self._members, self.make_up(int(np.clip(4 * len(self.rows), 24_000, 200_000))), self.run)
        return Baseline(wide, self._ranks, self._stacked[1], None if self.adjusted else self.rows.shares)

    @cached_property
    def _ranks(self) -> Ranks | None:
        return Ranks.learn(self._pilots.rows.x, self._members.groups[0].curved)

    @cached_property
    def _held_out(self) -> np.ndarray:
        return self._members.held_out(self.rows)

    @cached_property
    def _stacked(self) -> tuple[Rows, np.ndarray]:
        """The rows with the held-out baseline and its features, and the scaling of those."""
        rows = self.rows if self.adjusted else replace(self.rows, e=np.tile(self.rows.shares, (len(self.rows), 1)))
        assert rows.e is not None
        bases, features = as_baseline(NUMPY, self.run.family, self._held_out, rows.e.T.astype(np.float32))
        if self._ranks:
            ranks = [self._ranks(NUMPY, x.T) for x in np.array_split(rows.x, 1 + len(rows) // 4096)]
            features = np.vstack([np.hstack(ranks), features])
        scaling = np.stack([features.mean(1), 1 / (features.std(1) + 1e-3)])[..., None]
        base = np.stack(bases)[rows.arm, :, np.arange(len(rows))]
        return replace(rows, base=base).extended((features - scaling[0]) * scaling[1]), scaling
