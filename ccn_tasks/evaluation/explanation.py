"""Why the policy decides as it does: the covariates that drive it, and a shallow tree that mimics it."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier

from ccn_tasks.data.sample import Sample
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.decision.scores import PlainEngine
from ccn_tasks.evaluation.policy import show
from ccn_tasks.outcome.predictor import Predictor

DEPTH, LEVELS, SHUFFLED_ROWS = 2, 12, 200


def drivers(model: Predictor, test: Sample, goal: Goal) -> pd.DataFrame:
    """What shuffling each covariate does: how far it moves the gains between arms, and how many choices it changes."""
    rng = np.random.default_rng(0)
    few = test[rng.permutation(len(test))[: SHUFFLED_ROWS if model.ensemble.members.folds > 1 else 20]]
    cells, columns, engine = model.encoder.cells(few.covariates), Columns(few.personal), PlainEngine(model, goal)
    before, found = engine(cells, columns).utilities, {}
    for name, column in cells.items():
        after = engine(cells | {name: rng.permutation(column)}, columns).utilities
        found[name] = {
            "shift": np.ptp(after - before, axis=0).mean(),
            "changed": np.mean(after.argmax(0) != before.argmax(0)),
        }
    return pd.DataFrame(found).T


class Tree:
    """A tree of depth 2 over the columns as the user knows them."""

    def __init__(self, sample: Sample, labels: np.ndarray, weight: np.ndarray) -> None:
        self.features: list[tuple[pd.Series, str | None]] = []
        for _, column in (dict(sample.personal.items()) | dict(sample.covariates.items())).items():
            is_category = isinstance(column.dtype, pd.CategoricalDtype)
            self.features += [
                (column, level) for level in (column.value_counts().index[:LEVELS] if is_category else [None])
            ]
        # Ranks split as the values do, and survive the tree's single precision.
        x = np.column_stack([c.rank(method="dense") if level is None else c == level for c, level in self.features])
        self.x, self.weight = x.astype(np.float32), weight + 1e-12 * (weight.max() or 1)
        self.model = DecisionTreeClassifier(max_depth=DEPTH, min_samples_leaf=0.03, random_state=0)
        self.labels = self.model.fit(self.x, labels, self.weight).predict(self.x)

    def rules(self, names: list[str]) -> list[dict[str, Any]]:
        """One rule for each leaf. Branches that all end alike are merged."""
        tree = self.model.tree_

        def walk(node: int, rows: np.ndarray, conditions: list[str]) -> list[dict[str, Any]]:
            if len(ends := np.unique(self.labels[rows])) == 1:
                return [{"if": conditions, "then": names[int(ends[0])], "share": float(rows.mean())}]
            (column, level), x = self.features[tree.feature[node]], self.x[:, tree.feature[node]]
            left = np.where(np.isnan(x), tree.missing_go_to_left[node], x <= tree.threshold[node]).astype(bool)
            if level is not None:
                texts = [f"{column.name} is not {level}", f"{column.name} is {level}"]
            else:
                edge = show(column[left].max())
                texts = [f"{column.name} ≤ {edge}", f"{column.name} > {edge}"]
                if np.isinf(tree.threshold[node]):
                    texts = [f"{column.name} is known", f"{column.name} is missing"]
                elif np.isnan(x[rows]).any():
                    texts[1 - tree.missing_go_to_left[node]] += " or missing"
            children = zip((tree.children_left[node], tree.children_right[node]), (left, ~left), texts, strict=True)
            return [
                rule
                for child, side, text in children
                for rule in walk(child, rows & side, _tightened(conditions, text))
            ]

        return walk(0, np.ones(len(self.x), bool), [])


def _tightened(conditions: list[str], new: str) -> list[str]:
    """A later bound on the same side of the same column replaces the earlier one."""
    sides = tuple(new[: new.rindex(sign) + 3] for sign in (" ≤ ", " > ") if sign in new)
    return [*(old for old in conditions if not old.startswith(sides)), new]
