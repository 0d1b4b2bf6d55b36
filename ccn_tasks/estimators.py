"""The estimators, in scikit-learn's style."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, make_dataclass, replace
from inspect import cleandoc
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ccn_tasks import storage
from ccn_tasks.answers import Answers, as_rows, per_row
from ccn_tasks.data.files.reading import as_frame, like
from ccn_tasks.data.study.disagreeing import disagreement_warnings
from ccn_tasks.data.study.dropped import poor_overlap, what_was_dropped
from ccn_tasks.data.study.roles import Roles, Trait
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.policy import Policy, check_names
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.errors import InputError
from ccn_tasks.fitting.fit import fit
from ccn_tasks.model.stacks.outcome import OUTCOME_LEARNERS, with_users_regressors
from ccn_tasks.model.stacks.stacking import Learners
from ccn_tasks.options import options_of
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Predictor, comparing
from ccn_tasks.settings import Settings
from ccn_tasks.signatures import also_as_in_sklearn, spelt_out
from ccn_tasks.storage import Location

if TYPE_CHECKING:
    from ccn_tasks.evaluation.report.page import Evaluation

_POLICY_KEYS = tuple(each.name for each in fields(Policy))
_EVALUATE_OPTIONS = ("rule", "subgroups", "title", "label")
_CONSTRUCTOR_ROLES = ("reference",)
_GIVEN_OTHERWISE = (*_CONSTRUCTOR_ROLES, "weight")
_Estimator = TypeVar("_Estimator", bound=type)


def _takes_settings(*, but: Sequence[str]) -> Callable[[_Estimator], _Estimator]:
    """Give an estimator a keyword argument for each setting, in its constructor and in its docstring.

    scikit-learn finds an estimator's parameters in its constructor's signature, so `**settings` would not do.
    """
    options = [option for option in options_of(Settings) if option.name not in but]
    options += [option for option in options_of(Roles) if option.name in _CONSTRUCTOR_ROLES]
    types = Settings.__annotations__ | Roles.__annotations__
    # Regressors are objects, which no flag or study file could hold, so they are not in `Settings`.
    about_learners = "    learners=None: scikit-learn regressors by name, which join the outcome's stack"

    def decorate(estimator: Any) -> Any:
        parameters = [(option.name, types[option.name], option.default) for option in options]
        parameters.append(("learners", Mapping[str, Any] | None, None))
        holder: Any = make_dataclass(estimator.__name__, parameters, kw_only=True)
        estimator.__init__ = holder.__init__
        lines = [f"    {option.name}={option.default!r}: {option.about}" for option in options]
        estimator.__doc__ = "\n".join([cleandoc(estimator.__doc__ or ""), "", "Parameters:", *lines, about_learners])
        return estimator

    return decorate


@_takes_settings(but=("method", "alpha", "beta"))
class CCN(Answers, BaseEstimator):
    """Collaborating Causal Networks: each person's outcome distribution under each arm of a treatment.

    By default the means come from a stack of regressions, with no propensity. Around them, a network g(z, x) learns
    each arm's conditional CDF by classifying whether the outcome lies below z (Zhou, Carson and Carlson, 2022).
    `architecture="paper"` is the published network, which learns the means too. The answers are causal if the
    covariates hold every confounder and the arms overlap.

    docs/models.md explains the parameters. In this example, the drug adds 2 to the outcome:

    >>> import numpy as np, pandas as pd
    >>> from ccn_tasks import CCN
    >>> rng = np.random.default_rng(0)
    >>> people = pd.DataFrame({"age": rng.integers(20, 80, 300), "arm": rng.choice(["control", "drug"], 300)})
    >>> people["y"] = people["age"] / 10 + 2 * (people["arm"] == "drug") + rng.normal(0, 0.5, 300)
    >>> model = CCN(steps=20, members=2).fit(people, "arm", "y")
    >>> model.arms_, model.covariates_
    (['control', 'drug'], ['age'])
    """

    # scikit-learn's metadata routing passes the treatment on without being asked.
    __metadata_request__fit: ClassVar = {"treatment": True}
    __metadata_request__score: ClassVar = {"treatment": True}

    if TYPE_CHECKING:
        reference: Any
        learners: Mapping[str, Any] | None

        def __init__(self, **parameters: Any) -> None: ...

    @also_as_in_sklearn
    @spelt_out(Roles, Policy, but=_GIVEN_OTHERWISE)
    def fit(self, X: Any, treatment: Any, outcome: Any, sample_weight: Any = None, **roles: Any) -> Self:
        """Fit the model and return self. X is a DataFrame, or a 2-D array whose columns get the names x0, x1, ...

        `treatment`, `outcome`, `sample_weight` and the roles `id`, `cluster`, `propensity`, `event`, `entry` and
        `received` are each one value per row, or the name of a column of X. The roles `covariates`, `ignore`,
        `categorical` and `allow` name columns. With an `event`, the outcome is a right-censored time, which is
        modelled up to the `horizon`, and `entry` is when its follow-up began. With `received`, the treatment is an
        offer, and that says who took it up. With `dose=True`, it is an amount. `design` says why the arms can be
        compared: "randomised", "observational" or "within". By default it is worked out. A `propensity` may also be
        one number, or a mapping from arms to columns or numbers. With `time`, the study is a roll-out. With `cause`,
        the `event` column names competing causes. docs/designs.md leads from a study's design to these roles.

        Several outcomes are a list of names, or a table with a column for each. docs/studies.md explains each role. A
        warning lists any rows or columns that are dropped.

        `utility`, `cost`, `eligible`, `doses`, and a `budget` or a `cutoff`, are as in `decide`. They have no part in
        training, and become the `policy` that `decide` follows and `export` keeps.

        The fitted estimator has `arms_`, `reference_`, `covariates_`, `outcomes_`, `outcome_type_`, `horizon_` and
        `design_`. `meaning_` has sentences on what the outcome is, where that needs saying. `left_out_` counts the rows
        that were dropped, and `unused_` says why each column was. `stack_weights_` has each learner's weight in the
        first outcome's stack, and in each effect's.

        >>> X = people[["age"]].to_numpy()  # the table is from this class's example
        >>> treated = (people["arm"] == "drug").to_numpy()
        >>> from_arrays = CCN(steps=20, members=2).fit(X, treated, people["y"].to_numpy())
        >>> from_arrays.reference_, from_arrays.covariates_
        (False, ['x0'])
        """
        policy = Policy(**{name: roles.pop(name) for name in _POLICY_KEYS if name in roles})
        sample = self._sample(X, treatment, outcome, sample_weight, None, **roles)
        for note in policy.for_training(sample, evaluated=False).notes:
            warnings.warn(note, stacklevel=3)
        self.model_ = fit(sample, self._settings(), learners=self._learners())
        for doubt in poor_overlap(self.model_.study) + disagreement_warnings(sample.notes):
            warnings.warn(f"{doubt}.", stacklevel=3)
        self.policy_ = policy
        arms = sample.arms.at_doses(policy.doses)
        self.arms_ = list(arms.values)
        self.reference_ = None if arms.reference is None else self.arms_[arms.reference]
        self.covariates_ = self.model_.encoder.names
        self.outcomes_ = self.model_.outcomes
        self.outcome_type_ = self.model_.support.describe()
        self.meaning_ = sample.notes.get("meaning", [])
        self.horizon_ = sample.horizon
        self.design_ = sample.notes["design"]["name"]
        self.stack_weights_ = self.model_.study["stack_weights"]
        self.left_out_ = sample.notes["left_out"]
        self.unused_ = sample.notes["unused"]
        self.n_features_in_ = len(sample.notes["input_order"])
        if hasattr(X, "columns"):
            self.feature_names_in_ = np.array(sample.notes["input_order"], dtype=object)
        return self

    def predict(
        self, X: Any, *, outcome: str | None = None, doses: Any = None, after: int | None = None
    ) -> dict[Any, Distribution]:
        """Return a dict from each arm to the outcome's distribution under that arm, for every row of X.

        X is a table, an array in the order of training, or one person as a dict or a Series. A distribution has
        `mean`, `std`, `quantile`, `cdf` and `sample`, each with one answer for each row. With several outcomes,
        `outcome` names the one to predict, by default the first. If the treatment is an amount, the keys are the
        `doses`, which by default are `arms_`. In a roll-out, the outcome is the change this many periods `after` the
        start, where 0 is the first treated period. By default the periods are mixed as in the treated rows.

        >>> under_drug = model.predict(pd.DataFrame({"age": [30, 60]}))["drug"]  # the model of this class's example
        >>> under_drug.mean().round().tolist()
        [5.0, 8.0]
        >>> (under_drug.cdf(6.5) > 0.5).tolist()
        [True, False]
        """
        return self._offering(doses).predict(as_rows(X), outcome=outcome, doses=doses, after=after)

    def effect(
        self, X: Any, arm: Any = None, *, outcome: str | None = None, doses: Any = None, after: int | None = None
    ) -> np.ndarray | pd.DataFrame:
        """Return each row's conditional average treatment effect (CATE): an arm's mean less the reference arm's.

        With two arms, or a named `arm`, it is an array. Otherwise it is a DataFrame with a column for each other arm.
        `outcome`, `doses` and `after` are as in `predict`.

        >>> model.effect(pd.DataFrame({"age": [30, 60]})).round().tolist()  # the model of this class's example
        [2.0, 2.0]
        """
        return like(X, comparing(self._offering, arm, doses).effect(as_rows(X), arm, outcome=outcome, after=after))

    def export(self, bundle: Location) -> None:
        """Write the model to a folder of ONNX graphs, which `ccn_tasks.load` opens without torch.

        Nothing is written unless the graphs agree with this model.
        """
        from ccn_tasks.bundle.export import export

        check_is_fitted(self)
        export(self.model_, bundle, policy=self.policy.to_json())

    @also_as_in_sklearn
    @spelt_out(Roles, but=_GIVEN_OTHERWISE)
    def evaluate(
        self,
        X: Any,
        treatment: Any,
        outcome: Any,
        sample_weight: Any = None,
        *,
        utility: Any = None,
        cost: Any = None,
        budget: float | None = None,
        cutoff: float | None = None,
        eligible: Any = None,
        doses: Any = None,
        rule: Any = None,
        subgroups: Sequence[str] = (),
        title: str | None = None,
        label: Any = (),
        **roles: Any,
    ) -> "Evaluation":
        """Estimate the policy's value, the effects and the calibration by cross-fitting, with AIPW estimates.

        This estimator need not be fitted: each fold trains a model with its parameters. The data and the roles are as
        in `fit`, and `utility`, `cost`, `budget`, `cutoff`, `eligible` and `doses` as in `decide`. `rule` is a policy
        of your own to compare with, and `subgroups` names the columns to report effects by. `title` is the report's,
        and `label` maps columns and arms to what it should call them.

        Returns an `Evaluation`, with `metrics` and `save(folder)`. docs/evaluation.md explains the metrics.
        """
        from ccn_tasks.evaluation.cross_fitting import evaluate
        from ccn_tasks.evaluation.report.names import naming, unnamed_reference

        policy = Policy(utility, cost, eligible, budget, cutoff, doses)
        sample = self._sample(X, treatment, outcome, sample_weight, policy.columns(rule), **roles)
        goal, notes = policy.for_training(sample, rule)
        policy.check_cost(goal)
        words = naming(sample, title, label)
        for note in (*notes, *unnamed_reference(sample)):
            warnings.warn(note, stacklevel=3)
        return evaluate(sample, goal, self._settings(), subgroups, learners=self._learners()).with_study(words)

    @property
    def policy(self) -> Policy:
        """The utility, costs, eligibility, doses, and budget or cutoff that were passed to `fit`."""
        return getattr(self, "policy_", Policy())

    @property
    def _predictor(self) -> Predictor:
        check_is_fitted(self)
        return self.model_

    def _settings(self) -> Settings:
        others = (*_CONSTRUCTOR_ROLES, "learners")
        settings = {name: value for name, value in self.get_params(deep=False).items() if name not in others}
        return Settings(method="FCCN" if isinstance(self, FCCN) else "CCN", **settings)

    def _learners(self) -> Learners:
        if self.learners is None:
            return OUTCOME_LEARNERS
        if self._settings().architecture == "paper":
            raise InputError(
                'learners needs architecture="monotone", since the paper\'s architecture has no stack for them to join.'
            )
        return with_users_regressors(self.learners)

    def _sample(
        self, X: Any, treatment: Any, outcome: Any, weight: Any, personal: Collection[str] | None, /, **roles: Any
    ) -> Sample:
        """Check the arguments of `fit` or `evaluate`, warn of anything dropped, and return them as a `Sample`.

        `personal` names the columns that an evaluation's expressions use, and is None for a fit.
        """
        weight = roles.pop("weight", None) if weight is None else weight
        positional = {"treatment": treatment, "outcome": outcome, "weight": weight}
        for name in sorted(roles.keys() & self.get_params()):
            raise InputError(f"{name} is a parameter of the estimator, as in {type(self).__name__}({name}=...).")
        known = [role.name for role in options_of(Roles) if role.name not in (*positional, *_CONSTRUCTOR_ROLES)]
        known += ["sample_weight", *_POLICY_KEYS, *(() if personal is None else _EVALUATE_OPTIONS)]
        check_names(roles, known, "role or option")

        inputs = as_frame(as_rows(X))
        own = {name: getattr(self, name) for name in _CONSTRUCTOR_ROLES}
        table, named = _as_study(inputs, positional | roles | own)
        sample = make_sample(table, named, personal=personal or (), every_number=personal is not None)
        if remarks := what_was_dropped(sample.notes) + sample.notes.get("doubts", []):
            warnings.warn(". ".join(remarks) + ".", stacklevel=4)
        digest = storage.fingerprint(*(int(pd.util.hash_array(y).dot(sample.key)) for y in sample.outcomes.values()))
        return replace(sample, notes=sample.notes | {"input_order": list(inputs.columns), "hash": digest})


@_takes_settings(but=("method",))
class FCCN(CCN):
    """CCN with a propensity, which adjusts for confounding. This is the estimator to start with.

    By default its means and effects come from a stacked R-learner (Nie and Wager, 2021), and the network g learns the
    distribution around them. So `alpha` acts only on the distribution's shape, and moves no effect.
    `architecture="paper"` is the published FCCN, in which one network learns everything by
    g-loss + alpha * Wass-loss + beta * Assign-loss.

    The methods are those of `CCN`. In this example, the drug helps only the old, who are also likelier to get it:

    >>> import numpy as np, pandas as pd
    >>> from ccn_tasks import FCCN
    >>> rng = np.random.default_rng(0)
    >>> age = rng.integers(20, 80, 400)
    >>> treated = rng.random(400) < age / 100
    >>> y = age / 10 + treated * (age - 50) / 10 + rng.normal(0, 0.5, 400)
    >>> model = FCCN(steps=20, members=2).fit(pd.DataFrame({"age": age}), np.where(treated, "drug", "control"), y)
    >>> model.decide(pd.DataFrame({"age": [30, 70]}), utility="y")["decision"].tolist()
    ['control', 'drug']
    """


def _as_study(table: pd.DataFrame, given: dict[str, Any]) -> tuple[pd.DataFrame, Roles]:
    """Return the table with a new column for each role that was given as values, and `Roles` that name the columns."""
    roles = dict(given)
    for role in Roles.having(Trait.COLUMN | Trait.BY_ARM):
        if role == "outcome" and not isinstance(given[role], str):
            table, roles[role] = _with_outcomes(table, given[role])
        elif role == "propensity" and (entries := _propensity_entries(given.get(role), len(table))):
            roles[role] = entries
        elif given.get(role) is not None and not isinstance(given[role], str):
            table, roles[role] = _with_column(table, per_row(given[role], role, len(table)), role)
    for role in Roles.having(Trait.COLUMNS | Trait.BY_ARM):
        names = () if roles.get(role) is None else roles[role]
        roles[role] = list(map(str, names if pd.api.types.is_list_like(names) else [names]))
    return table, Roles(**roles)


def _propensity_entries(given: Any, rows: int) -> list[str]:
    """Convert a number, a mapping by arm or a list of `ARM:COL` to the strings that `--propensity` takes.

    Any other input, such as one value for each row, gives an empty list.
    """
    if isinstance(given, Mapping):
        return [f"{arm}:{column}" for arm, column in given.items()]
    if isinstance(given, list | tuple) and len(given) != rows and all(isinstance(entry, str) for entry in given):
        return list(given)
    return [str(given)] if isinstance(given, Real) else []


def _with_outcomes(table: pd.DataFrame, given: Any) -> tuple[pd.DataFrame, list[str]]:
    """Return the table with the outcomes as columns, and their names. `given` is names, values, or a table."""
    if isinstance(given, list | tuple) and len(given) != len(table) and all(isinstance(name, str) for name in given):
        return table, list(given)
    columns = {"outcome": given}
    if isinstance(given, Mapping) or (np.ndim(given) == 2 and np.shape(given)[1] > 1):
        columns = {f"outcome{at}": each for at, (_, each) in enumerate(pd.DataFrame(given).items())}
    names = []
    for unless_named, column in columns.items():
        table, name = _with_column(table, per_row(column, "outcome", len(table)), unless_named)
        names.append(name)
    return table, names


def _with_column(table: pd.DataFrame, column: pd.Series, role: str) -> tuple[pd.DataFrame, str]:
    """Add a column to the table under an unused name, and return the table and that name.

    An identical column of the same name is reused, so that it is not mistaken for a covariate.
    """
    name = column.name if isinstance(column.name, str) else role
    while name in table:
        if table[name].reset_index(drop=True).equals(column.reset_index(drop=True)):
            return table, name
        name += "_"
    return pd.concat([table, pd.Series(column.array, table.index, name=name)], axis=1), name
