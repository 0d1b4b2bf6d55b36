"""The methods that a fitted estimator and a loaded bundle share: decisions, intervals, scores and plots."""

import warnings
from collections.abc import Mapping
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.files.reading import frame_of, like
from ccn_tasks.decision import identity
from ccn_tasks.decision.engines.batch import PlainEngine
from ccn_tasks.decision.engines.certainty import Z95
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.expressions.scope import Vocabulary
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.policy import Policy
from ccn_tasks.decision.request import Request
from ccn_tasks.decision.scores import Scoring
from ccn_tasks.errors import InputError
from ccn_tasks.outcome.predictor import Predictor, comparing
from ccn_tasks.signatures import also_as_in_sklearn, spelt_out

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def as_rows(data: Any) -> Any:
    """Convert one person (a Series or a dict), a dict of columns or a list of dicts to a DataFrame.

    Any other input is returned as it is.
    """
    if isinstance(data, list | tuple) and all(isinstance(person, Mapping) for person in data) and data:
        return frame_of([dict(person) for person in data])
    if isinstance(data, pd.Series):
        return pd.DataFrame([data.to_dict()], index=[0 if data.name is None else data.name])
    if isinstance(data, Mapping):
        return frame_of(dict(data) if any(map(pd.api.types.is_list_like, data.values())) else [dict(data)])
    return data


class Answers:
    """Decisions, intervals, scores and plots from a trained model.

    Each method takes a table, an array in the order of training, one person as a dict or a Series, or a list of dicts.
    """

    @property
    def policy(self) -> Policy:
        """The stored policy, whose values `decide` uses for the options that its caller leaves out."""
        raise NotImplementedError

    @property
    def _predictor(self) -> Predictor:
        raise NotImplementedError

    def _offering(self, doses: Any) -> Predictor:
        """Return the model with these doses as its arms, by default the policy's. Other treatments are unchanged."""
        model = self._predictor
        if doses is None and model.arms.doses and not model.trained:
            doses = self.policy.doses
        return model.at_doses(doses)

    def scoring(self, request: Request, rows: int) -> Scoring:
        """Return the `Scoring` that answers this request, for a cohort of at least `rows` rows.

        A bundle uses `rows` to decide whether compiling the utilities is worth the time.

        A subclass may use the hint to choose how expected utilities are computed.
        """
        model = self._predictor
        goal = request.goal(Vocabulary.of_model(model), self.policy)
        request.check_cost(goal)
        model = model.under(goal.arms).after(request.after)
        return Scoring(model, request, goal, PlainEngine(model, goal, list(request.levels.values())))

    @spelt_out(Request)
    def decide(self, X: Any, utility: Any = None, **options: Any) -> pd.DataFrame:
        """Choose the best arm for each row, and return the table of scores, with their totals in `attrs["totals"]`.

        `utility` says what an outcome is worth, and higher is better. It is an expression or a function, or a
        mapping from arms to those, and by default the outcome itself. The options are `quantiles`, `cost`, `budget`,
        `cutoff`, `eligible`, `doses`, `rule`, `reasons`, `reference`, `interval`, `explore`, `seed`, `id` and
        `after`.
        docs/scoring.md explains them, and each column. What is not given comes from the model's `policy`, and
        `attrs["policy"]` says what was followed.

        Here an e-mail raises what the old spend by about 2, and lowers what the young spend:

        >>> people["age"].tolist()
        [25, 35, 55, 65]
        >>> model.decide(people)["decision"].tolist()
        ['control', 'control', 'E-Mail', 'E-Mail']

        It is not worth a price of 5 to anyone, and a budget goes to those who gain most for their cost:

        >>> model.decide(people, {"E-Mail": "y - 5"})["decision"].unique().tolist()
        ['control']
        >>> scores = model.decide(people, cost={"E-Mail": "where(age > 60, 1, 4)"}, budget=4)
        >>> scores["decision"].tolist()
        ['control', 'control', 'control', 'E-Mail']
        >>> scores.attrs["totals"]["spend"]
        {'control': 0.0, 'E-Mail': 1.0}
        """
        table = self._predictor.frame(as_rows(X))
        scoring = self.scoring(Request.of(utility, options), len(table))
        scores, notes = scoring.score_all(table)
        if self.policy:
            scores.attrs["policy"] = scoring.goal.describe()
        if meaning := scoring.model.study.get("meaning"):
            scores.attrs["meaning"] = meaning
        unknown = identity.unknown_columns(scoring, Header(table.columns.tolist()))
        if unknown and (slip := identity.renamed_id(str(scoring.model.id), table[unknown])):
            notes.append(str(InputError(slip)))
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return like(X, scores)

    def effect_interval(
        self,
        X: Any,
        arm: Any = None,
        *,
        alpha: float = 0.05,
        outcome: str | None = None,
        doses: Any = None,
        after: int | None = None,
    ) -> tuple[Any, Any]:
        """Return the lower and upper ends of a 1 - alpha interval for each row's CATE, each shaped as `effect` is.

        >>> low, high = model.effect_interval(people)
        >>> (high < 0).tolist(), (low > 0).tolist()
        ([True, True, False, False], [False, False, True, True])
        """
        if not 0 < alpha < 1:
            raise InputError(f"alpha must lie strictly between 0 and 1, but it is {alpha}.")
        model = comparing(self._offering, arm, doses).after(after).margin(outcome)
        table = model.frame(as_rows(X))
        goal = Goal.of(model.arms)
        effect = model.effect(table, arm)
        reference = model.arms.need_reference("An effect")
        others = [at for at in range(len(model.arms)) if at != reference] if arm is None else [model.arms.index(arm)]
        engine = PlainEngine(model, goal)
        contest = (model.encoder.cells(table), Columns(table))
        margin = np.column_stack(
            [engine.margin(*contest, np.full(len(table), other), np.full(len(table), reference)) for other in others]
        )
        margin[:, np.equal(others, reference)] = 0
        margin = margin.reshape(effect.shape) * NormalDist().inv_cdf(1 - alpha / 2) / Z95
        return like(X, effect - margin), like(X, effect + margin)

    def complier_effect(self, X: Any, arm: Any = None, *, outcome: str | None = None) -> np.ndarray | pd.DataFrame:
        """Return each row's conditional effect of taking the treatment, among compliers with those covariates.

        Compliers are people who take the treatment only because they are offered it.

        This needs a model that was trained with `received`, and has the shape of `effect`. An arm that did not move
        take-up gets NaN. It assumes that the offer is as good as random under the design, changes the outcome
        only through take-up, and moves nobody's take-up the opposite way. docs/compliance.md explains more.
        """
        model = self._predictor
        if not model.study["roles"].get("received"):
            raise InputError(
                "An effect on compliers needs a model that was trained with take-up, as in received=COLUMN."
            )
        table = model.frame(as_rows(X))
        effects = model.complier_effects(model.encoder.cells(table), model.position(outcome))
        if effects is None:
            raise InputError(
                "The model has no effect on compliers for take-up itself, for a censored time, or where the offer "
                "hardly changed take-up in the training rows. Run an evaluation for the average effect on compliers."
            )
        return like(X, model.against_reference(effects, arm, table.index))

    @also_as_in_sklearn
    def score(
        self,
        X: Any,
        treatment: Any = None,
        outcome: Any = None,
        sample_weight: Any = None,
        *,
        event: Any = None,
        entry: Any = None,
    ) -> float:
        """Return minus the mean CRPS of the predictions under each row's observed arm, so that higher is better.

        Every argument but X is one value for each row, or a column's name. The treatment and the outcome default to the
        columns used in training. Rows that lack either are left out. A time to an event needs its `event` too, and any
        `entry`. Its CRPS is the Brier score, integrated as far as both the model's follow-up and these rows' reach.
        With several outcomes, the one that `outcome` names is scored, or else the first.
        """
        from ccn_tasks.evaluation.new_rows import mean_crps

        model = self._predictor
        table = model.frame(as_rows(X))
        if len(model.outcomes) > 1:
            name = getattr(outcome, "name", outcome)
            model = model.margin(name if isinstance(name, str) else None)
            outcome = model.outcomes[0] if outcome is None else outcome
        given = {"treatment": treatment, "outcome": outcome, "event": event, "entry": entry}
        trained = model.study["roles"] | ({} if model.support.horizon else {"event": None})
        given = {role: trained.get(role) if each is None else each for role, each in given.items()}
        columns = {
            role: table[Header(table.columns).find(each, f"the {role}")]
            if isinstance(each, str)
            else per_row(each, role, len(table)).rename(role)
            for role, each in (given | {"weight": sample_weight}).items()
            if each is not None
        }
        return -mean_crps(model, table, columns)

    def plot(
        self,
        person: Any,
        utility: Any = None,
        *,
        threshold: Any = None,
        ax: "Axes | None" = None,
        outcome: str | None = None,
        doses: Any = None,
        after: int | None = None,
    ) -> "Axes":
        """Draw one person's distribution under each arm, and return matplotlib's axes.

        `threshold` is a number, or an expression of the person's columns. A `utility` marks its own thresholds and
        quantiles, and adds its value to the legend. Of several outcomes, `outcome` names the one to draw. Where the
        treatment is an amount, it draws a fan of quantiles over the `doses`.

        >>> from matplotlib.figure import Figure
        >>> axes = model.plot(people.iloc[0], threshold="10 + age / 20", ax=Figure().add_subplot())
        >>> axes.get_xlabel()
        'spend'
        """
        from ccn_tasks.decision.plot import draw, draw_fan

        model = self._offering(doses).after(after)
        table = model.frame(as_rows(person))
        if len(table) != 1:
            raise InputError(f"A plot is of one person, but there are {len(table):,} rows.")
        utility = self.policy.utility if utility is None else utility
        return (draw_fan if model.arms.doses else draw)(model, table, utility, threshold, ax, model.position(outcome))


def per_row(given: Any, role: str, rows: int) -> pd.Series:
    """Return `given` as a Series, or raise `InputError`, naming the `role`, unless it has one value for each row."""
    if np.shape(given) not in ((rows,), (rows, 1)):
        raise InputError(
            f"The {role} must have a value for each of X's {rows:,} rows, but its shape is {np.shape(given)}."
        )
    return given if isinstance(given, pd.Series) else pd.DataFrame(given).iloc[:, 0].infer_objects()
