"""Extremely randomised trees (Geurts, Ernst and Wehenkel, 2006), from scikit-learn."""

from dataclasses import dataclass

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression, most_relevant, with_arm

MOST_FEATURES = 30
MOST_ROWS = 40_000


@dataclass(frozen=True)
class Forest(FoldLearner):
    """Extremely randomised trees, for local structure in a few features. The arm is one more feature."""

    trees: int
    leaf: int  # the least rows in a leaf

    def suits(self, rows: Rows) -> bool:
        return len(rows) <= MOST_ROWS

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        # scikit-learn's own forest resets the process's warning filters round each tree, which threads cannot share.
        from sklearn.tree import ExtraTreeRegressor

        columns = most_relevant(relevance, MOST_FEATURES)
        arms = rows.arms
        seeds = np.random.default_rng(rows.seed).integers(2**31, size=self.trees)
        inputs = with_arm(rows.x[:, columns], rows.arm, arms)
        trees = [ExtraTreeRegressor(min_samples_leaf=self.leaf, max_features=0.6, random_state=seed) for seed in seeds]
        for tree in trees:
            tree.fit(inputs, rows.y, rows.weight, check_input=False)

        def predict(x: np.ndarray) -> np.ndarray:
            by_arm = (with_arm(x[:, columns], arm, arms).astype(np.float32, order="C") for arm in range(arms))
            return np.array([[tree.predict(each, check_input=False) for tree in trees] for each in by_arm]).mean(1)

        return Regression(predict)
