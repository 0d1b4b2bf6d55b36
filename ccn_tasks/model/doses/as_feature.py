"""Any learner as a learner of doses: the S-learner, in which the dose is one more feature."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.model.doses.rows import DoseRows, dose_features
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import Learner, Regression, extended_relevance


@dataclass(frozen=True)
class DoseAsFeature(Learner):
    learner: Learner

    def suits(self, rows: Rows) -> bool:
        return self.learner.suits(rows)

    def cross_fit(self, rows: Rows, relevance: Sequence[np.ndarray]) -> list[Regression]:
        assert isinstance(rows, DoseRows)
        features = rows.x.shape[1]
        given = dose_features(rows.doses, rows.dose)
        at_knots = dose_features(rows.doses, np.array(rows.doses.knots))
        relevance = extended_relevance(relevance, given.shape[1])

        def at_each_knot(fit: Regression) -> Regression:
            def predict(x: np.ndarray) -> np.ndarray:
                return np.vstack([fit(np.hstack([x, np.tile(knot, (len(x), 1))])) for knot in at_knots])

            products = [tuple(factor for factor in each if factor.column < features) for each in fit.products]
            own = None if fit.relevance is None else fit.relevance[:features]
            return replace(fit, predict=predict, relevance=own, products=list(filter(None, products)), units=None)

        return list(map(at_each_knot, self.learner.cross_fit(rows.with_target(rows.y).extended(given.T), relevance)))
