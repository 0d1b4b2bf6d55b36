"""The stacks put together: each arm's mean is the prognostic score, plus that arm's share of the effects."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model.extrapolation import Damping
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.units import Panel
from ccn_tasks.model.learners.base import Regression, extended_relevance
from ccn_tasks.model.link import Link
from ccn_tasks.model.stacks.effect import Effect, limited_translation, without_outliers
from ccn_tasks.model.stacks.lesson import Lesson, StackOutput, Taught
from ccn_tasks.model.stacks.outcome import Outcome, also_with_propensity
from ccn_tasks.model.stacks.propensity import Propensity, pairwise
from ccn_tasks.model.stacks.stacking import CrossFit
from ccn_tasks.model.stacks.within import within_regression

# A contrast's prior weight is LEAST_ODDS + MOST_ODDS * its learner's weight in the outcome's stack, or OTHER_ODDS.
LEAST_ODDS = 0.3
MOST_ODDS = 10.0
OTHER_ODDS = 2.0
LEAST_SURPRISE = 1e-4  # a row with a smaller treatment residual says nothing of the effect


def teach_arms(lesson: Lesson) -> Taught:
    """Fit the outcome's stack and then each arm's effect stack, and return them with their held-out predictions."""
    rows, propensity, panel, link, learners, _, adjusted = lesson
    learners = also_with_propensity(learners, propensity) if adjusted else learners
    outcome = Outcome.fit(rows, propensity.held_out, link, learners)
    teacher, held_out = Teacher.fit(rows, propensity, outcome, panel, adjusted).levelled(rows)
    damping = Damping.fit(rows, held_out.means)
    return Taught(teacher, held_out, rows, rows.factual(held_out.means), damping, rows.indicators > 0)


@dataclass(frozen=True)
class Teacher:
    """The fitted stacks for discrete arms, which together predict each arm's mean, the noise and the propensities.

    Each arm's effect is against the largest arm, from the rows of those two alone, so a small arm spoils no other. With
    `adjusted` false, as in CCN, the arms' overall shares stand for everyone's propensities.
    """

    propensity: Propensity
    outcome: Outcome
    effects: Mapping[int, Effect]
    moves: np.ndarray  # on the link scale: for each arm's effect, and in the largest arm's place for all the means
    adjusted: bool
    has_simple_effects = True

    @classmethod
    def fit(
        cls, rows: Rows, propensity: Propensity, outcome: Outcome, panel: Panel | None, adjusted: bool
    ) -> "Teacher":
        """Fit a stack for each arm's effect, and return the teacher. In a `panel`, rows are compared within units."""
        teacher = cls(propensity, outcome, {}, np.zeros(rows.arms), adjusted)
        seen_as = teacher
        if panel:
            rows = replace(rows, x=panel.x)
            seen_as = replace(
                teacher, propensity=propensity.on(rows), outcome=replace(outcome, means=outcome.means.on(rows))
            )
        effects = {}
        moves = np.zeros(rows.arms)
        for arm in sorted(set(range(rows.arms)) - {teacher.anchor}):
            effects[arm], moves[arm] = seen_as._fit_effect(rows, arm, panel)
        if panel and rows.arms > 2:
            moves += replace(seen_as, effects=effects, moves=moves)._reconciling(rows, panel)
        return replace(teacher, effects=effects, moves=moves)

    def levelled(self, rows: Rows) -> tuple["Teacher", StackOutput]:
        """Return a teacher with all means shifted towards the observed average, and its held-out predictions."""
        answers = self._held_out(rows)
        fitted = rows.factual(answers.means)
        slope = self.link.slope(answers.means)
        moves = self.moves.copy()
        moves[self.anchor] = limited_translation(rows.y - fitted, np.ones(len(rows)), rows.factual(slope), rows.weight)
        means = self.link.moved(answers.means, moves[self.anchor])
        return replace(self, moves=moves), answers._replace(means=means)

    def predict(self, fold: int, x: np.ndarray) -> StackOutput:
        """Predict means, noise and propensities for (rows, features), by the member fitted without this fold."""
        by_learner = {name: fit.predict(fold, x) for name, fit in self._outcome_fits().items()}
        return self._answers(fold, x, by_learner, self.propensity.predict(fold, x))

    def regressions(self) -> Iterator[Regression]:
        """Yield every fitted regression that contributes to the means or the propensities."""
        for fit in self._outcome_fits().values():
            yield from fit.members
        for stack in [*(effect.stack for effect in self.effects.values()), *self.propensity.stacks]:
            yield from stack.regressions()

    @property
    def link(self) -> Link:
        return self.outcome.link

    @property
    def shares(self) -> np.ndarray:
        """The weight of each arm's mean in the student's prognostic score."""
        return self.propensity.shares

    @property
    def effect_relevance(self) -> list[np.ndarray]:
        """The importances of the features and the prognostic score, as one array for each effect and fold."""
        return [each for effect in self.effects.values() for each in effect.stack.relevance]

    @property
    def effect_weights(self) -> dict[int, dict[str, float]]:
        """A dict from each arm to the learners' weights in the stack for its effect against the largest arm."""
        return {arm: effect.weights for arm, effect in self.effects.items()}

    @property
    def anchor(self) -> int:
        """The index of the largest arm, which the other arms' effects are estimated against."""
        return int(self.propensity.shares.argmax())

    def _outcome_fits(self) -> dict[str, CrossFit]:
        """The outcome's learners that have weight in its stack, or that an effect borrows."""
        stack = self.outcome.means
        borrowed = [name for effect in self.effects.values() for name in effect.borrowed if name in stack.fits]
        return {name: stack.fits[name] for name in [*stack.weights, *borrowed]}

    def _fit_effect(self, rows: Rows, arm: int, panel: Panel | None) -> tuple[Effect, float]:
        e = self._used(self.propensity.held_out)
        means = self.outcome.means.held_out
        prognosis = (e * means).sum(0)
        surprise = (rows.arm == arm) - pairwise(e, self.propensity.shares, arm, self.anchor)
        residual = rows.y - rows.factual(means)
        sd = self.outcome.held_out_sd(prognosis)
        rows = replace(rows, x=self.outcome.scaling.appended(rows.x, prognosis))

        among = np.isin(rows.arm, [self.anchor, arm])
        if panel and panel.compares(rows.arm, among):
            surprise, residual = (panel.demeaned(each, among * rows.weight / sd**2) for each in (surprise, residual))
            rows = replace(rows, fold=panel.fold)
        among &= np.abs(surprise) > LEAST_SURPRISE
        rows = rows[among]
        surprise, residual, sd, prognosis = (each[among] for each in (surprise, residual, sd, prognosis))
        explained = surprise * (means[arm] - means[self.anchor])[among]
        scale = self._scale(prognosis)
        fits = self.outcome.means.fits
        held_out = {name: fits[name].held_out[:, among] for name in self.outcome.lenders}
        contrasts = self._contrasts(held_out, means[:, among], arm, scale)
        task = replace(rows, y=residual + explained, weight=rows.weight / sd**2)
        exposure = surprise * scale
        relevance = extended_relevance(self.outcome.means.relevance)
        tamed = task if rows.binary else without_outliers(task, sd, exposure, contrasts, relevance)
        effect = Effect.fit(tamed, exposure, contrasts, relevance, odds=self._odds(contrasts))
        left = task.y - exposure * effect.held_out(contrasts)
        return effect, limited_translation(left, surprise, surprise * self.link.slope(prognosis), rows.weight)

    def _reconciling(self, rows: Rows, panel: Panel) -> np.ndarray:
        """Return a shift for each arm that brings its effect near the within estimator's, fitted to all arms at once.

        This is needed because an arm may share no unit with the largest arm, and be linked to it only through others.
        """
        others = np.arange(rows.arms) != self.anchor
        moves = np.zeros(rows.arms)
        fitted = rows.factual(self._held_out(rows).means)
        moves[others] = within_regression(rows, fitted, panel, self.link, rows.indicators[others]).free
        return moves

    def _held_out(self, rows: Rows) -> StackOutput:
        means = np.empty((rows.arms, len(rows)))
        held_e = self.propensity.held_out
        for fold in np.unique(rows.fold):
            held = rows.fold == fold
            by_learner = {name: fit.held_out[:, held] for name, fit in self.outcome.means.fits.items()}
            means[:, held] = self._answers(fold, rows.x[held], by_learner, held_e[:, held]).means
        return StackOutput(means, self.outcome.noise.held_out[0], held_e)

    def _answers(self, fold: int, x: np.ndarray, by_learner: Mapping[str, np.ndarray], e: np.ndarray) -> StackOutput:
        used = self._used(e)
        stacked = np.sum([weight * by_learner[name] for name, weight in self.outcome.means.weights.items()], 0)
        prognosis = (used * stacked).sum(0)
        informed = self.outcome.scaling.appended(x, prognosis)
        scale = self._scale(prognosis)
        effects = np.zeros_like(e)
        for arm, effect in self.effects.items():
            effects[arm] = scale * effect.predict(fold, informed, self._contrasts(by_learner, stacked, arm, scale))
            effects[arm] += self.moves[arm] * self.link.slope(prognosis)
        means = self.link.within(NUMPY, prognosis + effects - (used * effects).sum(0))
        means = self.link.moved(means, self.moves[self.anchor])
        return StackOutput(means, self.outcome.noise.predict(fold, informed)[0], e)

    def _contrasts(
        self, by_learner: Mapping[str, np.ndarray], stacked: np.ndarray, arm: int, scale: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return, by name, candidate estimates of each row's effect of `arm` against the anchor, divided by `scale`.

        There is one for each outcome learner, one for the stack, and one that gives all the same outcome under `arm`.
        """
        contrasts = {name: means[arm] - means[self.anchor] for name, means in {**by_learner, "stack": stacked}.items()}
        contrasts["flat arm"] = self.outcome.scaling.mean - stacked[self.anchor]
        return {name: contrast / scale for name, contrast in contrasts.items()}

    def _odds(self, contrasts: Iterable[str]) -> dict[str, float]:
        """Return each contrast's prior weight in the effect's stack, which grows with its weight in the outcome's.

        Where overlap is poor the R-loss says little, and a learner that fits the outcomes well is the best guess.
        """
        weights = self.outcome.means.weights
        odds = {name: LEAST_ODDS + MOST_ODDS * weights.get(name, 0.0) for name in contrasts}
        return odds | {"stack": OTHER_ODDS, "flat arm": OTHER_ODDS}

    def _scale(self, prognosis: np.ndarray) -> np.ndarray:
        """Return each row's unit of effect: p * (1 - p) at the prognosis p under the logit link, and otherwise 1."""
        return self.link.slope(prognosis) if self.link.kind == "logit" else np.ones_like(prognosis)

    def _used(self, e: np.ndarray) -> np.ndarray:
        return e if self.adjusted else np.broadcast_to(self.propensity.shares[:, None], e.shape)
