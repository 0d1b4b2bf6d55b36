"""The estimators, in scikit-learn's style."""

import warnings
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from ccn_tasks import storage
from ccn_tasks.answers import Answers, as_rows, per_row
from ccn_tasks.data.files.reading import as_frame
from ccn_tasks.data.study.dropped import what_was_dropped
from ccn_tasks.data.study.sample import Roles, Sample, make_sample
from ccn_tasks.decision.goal import Goal, columns_used
from ccn_tasks.decision.request import check_names
from ccn_tasks.errors import InputError
from ccn_tasks.model.fitting import fit
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Predictor
from ccn_tasks.settings import Settings
from ccn_tasks.storage import Location

if TYPE_CHECKING:
    from ccn_tasks.evaluation.report.page import Evaluation

_EVALUATE_OPTIONS = ("utility", "cost", "budget", "eligible", "rule", "subgroups")


class CCN(Answers, BaseEstimator):
    """Collaborating Causal Networks: the distribution of the outcome under each arm, trained with the g-loss.

    docs/models.md explains the parameters.

    >>> model = CCN(seed=0).fit(X, treatment, outcome)
    >>> model.predict(X)[1].quantile(0.9)
    """

    def __init__(
        self,
        *,
        architecture: str = "monotone",
        learner: str = "T",
        reference: Any = None,
        outcome_type: str = "auto",
        members: int = 4,
        steps: int | None = None,
        z: str = "uniform",
        device: str = "auto",
        seed: int = 0,
    ) -> None:
        self.architecture, self.learner, self.reference, self.outcome_type = (
            architecture,
            learner,
            reference,
            outcome_type,
        )
        self.members, self.steps, self.z, self.device, self.seed = members, steps, z, device, seed

    def fit(self, X: Any, treatment: Any, outcome: Any, sample_weight: Any = None, **roles: Any) -> Self:
        """Train on a DataFrame or an array.

        `treatment`, `outcome`, `sample_weight` and the roles `id`, `cluster`, `propensity` and `event` are each one
        value per row, or the name of a column of X. The roles `covariates`, `ignore`, `categorical` and `allow` name
        columns. With an `event`, the outcome is a censored time, which is told as far as the `horizon`.
        A warning lists any rows or columns that are dropped, and `left_out_` and `unused_` keep them.
        """
        sample = self._sample(X, treatment, outcome, sample_weight, None, **roles)
        self.model_ = fit(sample, self._settings())
        self.arms_, self.reference_ = list(sample.arms.values), sample.arms.reference
        if self.reference_ is not None:
            self.reference_ = self.arms_[self.reference_]
        self.covariates_, self.outcome_type_ = self.model_.encoder.names, self.model_.support.describe()
        self.left_out_, self.n_features_in_ = sample.notes["left_out"], len(sample.notes["input_order"])
        self.unused_ = sample.notes["unused"]
        self.horizon_ = sample.horizon
        if hasattr(X, "columns"):
            self.feature_names_in_ = np.array(sample.notes["input_order"], dtype=object)
        return self

    def predict(self, X: Any) -> dict[Any, Distribution]:
        """For each arm, the distribution of the outcome for each row."""
        check_is_fitted(self)
        return self.model_.predict(as_rows(X))

    def effect(self, X: Any, arm: Any = None) -> np.ndarray | pd.DataFrame:
        """The CATE against the reference arm: an array for one arm, else a column for each other arm."""
        check_is_fitted(self)
        return self.model_.effect(as_rows(X), arm)

    def export(self, bundle: Location) -> None:
        """Write the ONNX bundle, once its graphs are shown to agree with this model."""
        from ccn_tasks.bundle.export import export

        check_is_fitted(self)
        export(self.model_, bundle)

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
        eligible: Any = None,
        rule: Any = None,
        subgroups: Sequence[str] = (),
        **roles: Any,
    ) -> "Evaluation":
        """Cross-fit models with these parameters, and judge their policy. This estimator need not be fitted.

        Returns an `Evaluation`, with `metrics` and `save(folder)`.
        """
        from ccn_tasks.evaluation.crossfit.cross_fitting import evaluate

        personal = columns_used(utility, cost, eligible, rule=rule)
        sample = self._sample(X, treatment, outcome, sample_weight, personal, **roles)
        goal = Goal.of(sample.arms, utility, cost, budget, eligible=eligible, rule=rule)
        return evaluate(sample, goal, self._settings(), [subgroups] if isinstance(subgroups, str) else subgroups)

    @property
    def _predictor(self) -> Predictor:
        check_is_fitted(self)
        return self.model_

    def _settings(self) -> Settings:
        parameters = self.get_params()
        del parameters["reference"]
        return Settings(method="FCCN" if isinstance(self, FCCN) else "CCN", **parameters)

    def _sample(
        self, X: Any, treatment: Any, outcome: Any, weight: Any, personal: list[str] | None, /, **roles: Any
    ) -> Sample:
        if weight is None:
            weight = roles.pop("weight", None)
        for name in sorted(roles.keys() & self.get_params()):
            raise InputError(f"{name} is a parameter of the estimator, as in {type(self).__name__}({name}=...).")
        known = [
            field.name for field in fields(Roles) if field.name not in ("treatment", "outcome", "weight", "reference")
        ]
        check_names(
            roles, [*known, "sample_weight", *(() if personal is None else _EVALUATE_OPTIONS)], "role or option"
        )
        table = as_frame(as_rows(X))
        inputs = list(table.columns)
        given = {"treatment": treatment, "outcome": outcome, "weight": weight}
        given |= {role: roles.pop(role, None) for role in ("id", "cluster", "propensity", "event")}
        for role, values in given.items():
            if values is None or isinstance(values, str):
                roles[role] = values
                continue
            column = per_row(values, role, len(table))
            name = column.name if isinstance(column.name, str) else role
            # X may still hold the same column, which must not then pass for a covariate.
            while name in table and not table[name].reset_index(drop=True).equals(column.reset_index(drop=True)):
                name += "_"
            added = pd.Series(column.array, table.index, name=name)
            table = table if name in table else pd.concat([table, added], axis=1)
            roles[role] = name
        for role in ("propensity", "covariates", "ignore", "categorical", "allow"):
            roles[role] = [roles[role]] if isinstance(roles.get(role), str) else list(roles.get(role) or ())
        sample = make_sample(
            table, Roles(reference=self.reference, **roles), personal=personal or (), every_number=personal is not None
        )
        if dropped := what_was_dropped(sample.notes) + sample.notes.get("doubts", []):
            warnings.warn(". ".join(dropped) + ".", stacklevel=3)
        digest = storage.fingerprint(int(pd.util.hash_array(sample.y).dot(sample.key)))
        return replace(sample, notes=sample.notes | {"input_order": inputs, "hash": digest})


class FCCN(CCN):
    """CCN on the representation [phi_W, phi_A, e], trained with g-loss + alpha * Wass-loss + beta * Assign-loss."""

    def __init__(
        self,
        *,
        alpha: float | None = None,
        beta: float | None = None,
        architecture: str = "monotone",
        learner: str = "T",
        reference: Any = None,
        outcome_type: str = "auto",
        members: int = 4,
        steps: int | None = None,
        z: str = "uniform",
        device: str = "auto",
        seed: int = 0,
    ) -> None:
        self.alpha, self.beta = alpha, beta
        super().__init__(
            architecture=architecture,
            learner=learner,
            z=z,
            device=device,
            seed=seed,
            reference=reference,
            outcome_type=outcome_type,
            members=members,
            steps=steps,
        )
