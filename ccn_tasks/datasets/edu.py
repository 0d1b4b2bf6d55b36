"""EDU: the paper's semi-synthetic recipe, on the study of Banerji, Berry and Shotland (2017) or on a stand-in."""

import numpy as np
import pandas as pd

ROWS = 8627
TEST_ROWS = 1000
CONTINUOUS = 18
BINARY = 14
SCHOOLING = 23  # the position of m among the covariates
COVARIATES = [f"x{j}" for j in range(1, CONTINUOUS + BINARY + 1)]


def stand_in() -> str:
    """Return synthetic data with the same shape as the real EDU study, as CSV text.

    DVC pins these bytes, so they come from integer arithmetic on NumPy's frozen generator alone.
    """
    rng = np.random.RandomState(2017)

    def bell(*shape: int) -> np.ndarray:  # about normal, in thousandths
        return rng.randint(0, 1001, (12, *shape), dtype=np.int64).sum(0) - 6000

    traits = bell(ROWS, 4)
    x = (traits @ rng.randint(-3, 4, (4, len(COVARIATES)), dtype=np.int64) + 9 * bell(ROWS, len(COVARIATES))) // 10
    x[:, CONTINUOUS:] = 1000 * (x[:, CONTINUOUS:] > rng.randint(-800, 801, BINARY, dtype=np.int64))
    treatment = rng.randint(0, 2, ROWS, dtype=np.int64)
    level = x @ rng.randint(-10, 11, len(COVARIATES), dtype=np.int64) // 60
    effect = x @ rng.randint(-10, 11, len(COVARIATES), dtype=np.int64) // 60
    bend = np.abs(x[:, 0] + x[:, 1]) // 4 + np.maximum(x[:, 2], 0) * x[:, SCHOOLING] // 2000
    final = level + bend + treatment * (effect + 100) + bell(ROWS)
    lines = [",".join([*COVARIATES, "treatment", "final"])]
    for row, arm, outcome in zip(x.tolist(), treatment.tolist(), final.tolist(), strict=True):
        cells = [f"{v / 1000:.3f}" for v in row[:CONTINUOUS]] + [str(v // 1000) for v in row[CONTINUOUS:]]
        lines.append(",".join([*cells, str(arm), f"{outcome / 1000:.3f}"]))
    return "\n".join(lines) + "\n"


def simulate(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Simulate one EDU repetition from a raw table, and return its treatments, outcomes and true means.

    The column `test` flags the test rows. `band` flags rows with a propensity between 0.3 and 0.7, which the paper
    drops.
    """
    from sklearn.neural_network import MLPRegressor

    rng = np.random.default_rng([seed, ROWS])
    x = table[COVARIATES].to_numpy(float, copy=True)
    is_continuous = np.array([len(np.unique(column)) > 2 for column in x.T])
    x[:, is_continuous] = (x[:, is_continuous] - x[:, is_continuous].mean(0)) / x[:, is_continuous].std(0)
    surfaces = []
    for arm in (0, 1):
        rows = table["treatment"].to_numpy() == arm
        # The paper does not say how long to train. Stopping on held-out rows keeps noise out of the surfaces.
        options = {"activation": "logistic", "learning_rate_init": 0.01, "early_stopping": True, "max_iter": 1000}
        network = MLPRegressor(hidden_layer_sizes=(32,), random_state=seed, **options)
        surfaces.append(network.fit(x[rows], table["final"].to_numpy(float)[rows]).predict(x))
    f0, f1 = np.array(surfaces) * 1.5 / np.std(surfaces[1] - surfaces[0])
    m = x[:, SCHOOLING]
    y0 = f0 + (2 - m) * rng.normal(0, 0.5, len(x))
    y1 = f1 + (2 - m) * rng.exponential(0.5, len(x))
    propensity = 1 / (1 + np.exp(-x @ rng.uniform(-0.8, 0.8, x.shape[1])))
    treated = rng.random(len(x)) < propensity
    band = (propensity > 0.3) & (propensity < 0.7)
    test = np.zeros(len(x), bool)
    kept = np.flatnonzero(~band)
    test[rng.choice(kept, min(TEST_ROWS, len(kept) // 4), replace=False)] = True
    return pd.DataFrame(x, columns=COVARIATES).assign(
        treatment=treated.astype(int),
        outcome=np.where(treated, y1, y0),
        counterfactual=np.where(treated, y0, y1),
        mu0=f0,
        mu1=f1 + (2 - m) * 0.5,
        m=m,
        v=rng.uniform(0, 1.5, len(x)),
        test=test,
        band=band,
    )
