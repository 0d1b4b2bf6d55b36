"""A scikit-learn regressor that the user supplied, as a learner."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np

from ccn_tasks.errors import InputError, quote
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression, with_arm

_ONE_AT_A_TIME = Lock()  # folds run in threads, which a regressor need not be safe in


@dataclass(frozen=True)
class UsersLearner(FoldLearner):
    """An S-learner: the regressor reads the features and an indicator of each arm. Each fold fits its own clone."""

    name: str
    regressor: Any

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        from sklearn.base import clone
        from sklearn.utils.validation import has_fit_parameter

        arms = rows.arms
        regressor = clone(self.regressor)
        weights = {"sample_weight": rows.weight} if has_fit_parameter(regressor, "sample_weight") else {}
        with _ONE_AT_A_TIME, self._named_in_errors():
            regressor.fit(with_arm(rows.x, rows.arm, arms), rows.y, **weights)

        def predict(x: np.ndarray) -> np.ndarray:
            with _ONE_AT_A_TIME, self._named_in_errors():
                by_arm = [np.reshape(regressor.predict(with_arm(x, arm, arms)), len(x)) for arm in range(arms)]
            means = np.array(by_arm, float)
            if not np.isfinite(means).all():
                raise InputError(f"The learner {quote(self.name)} predicted values that are missing or infinite.")
            return means

        return Regression(predict)

    @contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"This came from the learner {quote(self.name)}, which reads an array with no column names.")
            raise


def users_learners(regressors: Any) -> dict[str, UsersLearner]:
    """Wrap each scikit-learn regressor in a mapping by name as a learner. Raise `InputError` for any other input."""
    from sklearn.base import BaseEstimator, is_regressor

    if not isinstance(regressors, Mapping) or not all(isinstance(name, str) for name in regressors):
        raise InputError('learners must map names to regressors, as in learners={"trees": RandomForestRegressor()}.')
    for name, regressor in regressors.items():
        if not (isinstance(regressor, BaseEstimator) and is_regressor(regressor)):
            raise InputError(
                f"The learner {quote(name)} must be an instance of a scikit-learn regressor, even where the outcome is "
                f"binary, but it is {regressor!r}."
            )
    return {name: UsersLearner(name, regressor) for name, regressor in regressors.items()}
