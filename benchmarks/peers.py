"""The peers. Each takes encoded training rows, and returns a function from encoded rows to a distribution per arm."""

from collections.abc import Callable

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.support import Support

Predict = Callable[[np.ndarray], list[Distribution]]
SLOW_PEER_ROWS = 30_000  # BART and NGBoost see at most this many rows
GP_ROWS, GP_TUNING_ROWS = 4000, 800  # per arm
LEVELS = np.array([0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99])


def normals(location: np.ndarray, scale: np.ndarray, weight: np.ndarray | None = None) -> Distribution:
    """A mixture from arrays of shape (components, rows)."""
    location, scale = np.atleast_2d(location).astype(float), np.maximum(np.atleast_2d(scale).astype(float), 1e-9)
    weight = np.full(len(location), 1 / len(location)) if weight is None else weight
    parts = (np.broadcast_to(weight[:, None], location.shape), location, scale)
    return Distribution(Law(NUMPY, Support(0.0, 1.0), *(part[None] for part in parts), None), np.ones(1))


def per_arm(fit_one: Callable) -> Callable[[np.ndarray, np.ndarray, np.ndarray], Predict]:
    def fit(x: np.ndarray, arm: np.ndarray, y: np.ndarray) -> Predict:
        models = [fit_one(x[arm == a], y[arm == a]) for a in np.unique(arm)]
        return lambda new: [model(new) for model in models]

    return fit


def bart(x: np.ndarray, arm: np.ndarray, y: np.ndarray) -> Predict:
    """stochtree's BART with a variance forest, given the arm and a propensity as Hahn, Murray and Carvalho advise.

    The classic sampler, after a burn-in, beat the grow-from-root start on the development seeds.
    """
    from sklearn.linear_model import LogisticRegression
    from stochtree import BARTModel

    x, arm, y, arms = x[:SLOW_PEER_ROWS], arm[:SLOW_PEER_ROWS], y[:SLOW_PEER_ROWS], arm.max() + 1
    propensity = LogisticRegression(C=0.1, max_iter=500).fit(x, arm)

    def design(rows: np.ndarray, given: np.ndarray) -> np.ndarray:
        return np.column_stack([rows, propensity.predict_proba(rows)[:, 1:], np.eye(arms)[given, 1:]]).astype(float)

    model = BARTModel()
    general = {"random_seed": 0, "sample_sigma2_global": False, "num_threads": 1}
    sweeps = {"num_gfr": 0, "num_burnin": 500, "num_mcmc": 200}
    model.sample(design(x, arm), y, **sweeps, general_params=general, variance_forest_params={"num_trees": 20})

    def predict(new: np.ndarray) -> list[Distribution]:
        draws = [model.predict(design(new, np.full(len(new), a))) for a in range(arms)]
        return [normals(d["y_hat"].T[::4], np.sqrt(d["variance_forest_predictions"].T[::4])) for d in draws]

    return predict


@per_arm
def gaussian_process(x: np.ndarray, y: np.ndarray) -> Callable:
    """An RBF kernel with a length for each covariate, plus a linear one, tuned by marginal likelihood."""
    import torch

    centre, spread = y.mean(), y.std()
    rows, target = torch.tensor(x[:GP_ROWS]).double(), torch.tensor((y[:GP_ROWS] - centre) / spread)
    lengths = torch.full((x.shape[1],), 0.5 * np.log(x.shape[1]) + 0.5, dtype=torch.float64, requires_grad=True)
    sizes = torch.tensor([0.0, -np.log(x.shape[1]) - 2, -1.0], dtype=torch.float64, requires_grad=True)

    def kernel(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        u, v = a / lengths.exp(), b / lengths.exp()
        closeness = u @ v.T - 0.5 * (u * u).sum(1)[:, None] - 0.5 * (v * v).sum(1)
        return (sizes[0] + closeness).exp() + sizes[1].exp() * a @ b.T

    def covariance(a: torch.Tensor) -> torch.Tensor:
        return kernel(a, a) + (sizes[2].exp() + 1e-6) * torch.eye(len(a))

    optimiser = torch.optim.Adam([lengths, sizes], 0.15)
    for _ in range(40):
        optimiser.zero_grad()
        matrix = covariance(rows[:GP_TUNING_ROWS])
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix.detach()))
        alpha = inverse @ target[:GP_TUNING_ROWS]
        matrix.backward(0.5 * (inverse - alpha[:, None] * alpha))
        optimiser.step()
    lengths, sizes = lengths.detach(), sizes.detach()
    root = torch.linalg.cholesky(covariance(rows))
    alpha = torch.cholesky_solve(target[:, None], root)[:, 0]

    def predict(new: np.ndarray) -> Distribution:
        points = torch.tensor(new).double()
        cross = kernel(rows, points)
        prior = sizes[0].exp() + sizes[1].exp() * (points * points).sum(1) + sizes[2].exp() + 1e-6
        variance = prior - torch.linalg.solve_triangular(root, cross, upper=False).square().sum(0)
        return normals(centre + spread * (alpha @ cross).numpy(), spread * variance.sqrt().numpy())

    return predict


@per_arm
def ngboost(x: np.ndarray, y: np.ndarray) -> Callable:
    """A normal, with the default trees and rate, stopped early on a fifth of the rows."""
    from ngboost import NGBRegressor

    x, y = x[: SLOW_PEER_ROWS // 2], y[: SLOW_PEER_ROWS // 2]
    held = np.arange(len(y)) % 5 == 0
    model = NGBRegressor(n_estimators=1000, verbose=False, random_state=0)
    model.fit(x[~held], y[~held], x[held], y[held], early_stopping_rounds=20)

    def predict(new: np.ndarray) -> Distribution:
        found = model.pred_dist(new, max_iter=model.best_val_loss_itr + 1).params
        return normals(found["loc"], found["scale"])

    return predict


@per_arm
def conformal_boosting(x: np.ndarray, y: np.ndarray) -> Callable:
    """LightGBM at nine quantiles, each shifted so that it is exact on a calibration quarter of the rows."""
    import lightgbm

    held, models = np.arange(len(y)) % 4 == 0, []
    for level in LEVELS:
        settings = {"objective": "quantile", "alpha": level, "num_threads": 1, "verbose": -1, "num_leaves": 15}
        model = lightgbm.train(
            settings | {"min_data_in_leaf": min(20, len(y) // 8)},
            lightgbm.Dataset(x[~held], y[~held]),
            300,
            [lightgbm.Dataset(x[held], y[held])],
            callbacks=[lightgbm.early_stopping(15, verbose=False)],
        )
        models.append((model, np.quantile(y[held] - model.predict(x[held]), level)))

    def predict(new: np.ndarray) -> Distribution:
        q = np.sort([model.predict(new, num_threads=1) + shift for model, shift in models], 0)
        gaps = np.diff(q, axis=0)  # each gap between quantiles becomes one smooth bump, and so does each tail
        location = np.vstack([q[0] - gaps[0] / 2, q[:-1] + gaps / 2, q[-1] + gaps[-1] / 2])
        return normals(location, np.vstack([2 * gaps[0], gaps / 2, 2 * gaps[-1]]), np.diff([0, *LEVELS, 1]))

    return predict


def causal_forest(x: np.ndarray, arm: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """EconML's CausalForestDML with its default 100 trees, and boosting for the nuisances. Effects only."""
    from econml.dml import CausalForestDML
    from lightgbm import LGBMClassifier, LGBMRegressor

    shared = {"n_jobs": 1, "verbose": -1, "learning_rate": 0.05, "num_leaves": 15}
    model = CausalForestDML(
        model_y=LGBMRegressor(n_estimators=200, **shared),
        model_t=LGBMClassifier(n_estimators=50, **shared),
        discrete_treatment=True,
        n_jobs=1,
        random_state=0,
    )
    return model.fit(y, arm, X=x).effect


def policy_tree(x: np.ndarray, arm: np.ndarray, utility: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """EconML's doubly robust policy tree of depth 2, on realised utilities. Decisions only."""
    from econml.policy import DRPolicyTree

    return DRPolicyTree(max_depth=2, min_propensity=0.02, random_state=0).fit(utility, arm, X=x).predict


DISTRIBUTIONAL = {"bart": bart, "gp": gaussian_process, "ngboost": ngboost, "conformal": conformal_boosting}
