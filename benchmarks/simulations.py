"""Simulations chosen to be unkind to a small, sparse, smooth network. A seed draws structure and rows alike."""

import zlib

import numpy as np
import pandas as pd
from scipy.special import expit

TEST_ROWS = 1000
SIZES = {  # training rows, covariates
    "steps": (2000, 20),
    "dense": (2000, 50),
    "confounders": (2000, 100),
    "noise": (1000, 205),
    "heavy": (2000, 10),
    "modes": (2000, 10),
    "overlap": (2000, 10),
    "null": (1000, 20),
    "small": (200, 10),
    "stores": (2000, 10),
    "large": (200_000, 20),
}


def simulate(kind: str, seed: int, rows: int | None = None, columns: int | None = None) -> pd.DataFrame:
    rng = np.random.default_rng([seed, zlib.crc32(kind.encode())])
    n, p = (rows or SIZES[kind][0]) + TEST_ROWS, columns or SIZES[kind][1]
    x = rng.standard_normal((n, p))
    c, k = rng.uniform(0.7, 1.3, 8), rng.uniform(-0.6, 0.6, 8)
    base = c[0] * np.sin(1.5 * x[:, 0]) + c[1] * x[:, 1] + 0.5 * c[2] * x[:, 2] * x[:, 3]
    effect = 0.5 + c[3] * np.tanh(x[:, 0] + x[:, 4])
    logit = 0.6 * x[:, 1] - 0.4 * x[:, 0]
    noise = rng.standard_normal((2, n))

    if kind == "steps":
        up = x[:, :8] > k
        base = 2 * c[0] * up[:, 0] + 2 * c[1] * up[:, 1] * up[:, 2] + c[2] * x[:, 3] * up[:, 4]
        effect = 2 * c[3] * up[:, 5] - 2 * c[4] * up[:, 0] * up[:, 6]
        logit = 1.0 * up[:, 0] - 1.0 * up[:, 1]
    elif kind == "dense":
        base, effect = x @ rng.normal(0, 0.1, p), 0.5 + x @ rng.normal(0, 0.07, p)
        logit = 0.3 * x[:, 0]
    elif kind == "confounders":
        signs = rng.choice([-1, 1], p)
        base, effect = x @ (signs * rng.uniform(0.02, 0.08, p)), np.full(n, 0.5)
        logit = x @ (signs * rng.uniform(0.04, 0.12, p))
    elif kind == "heavy":
        noise = rng.standard_t(2.5, (2, n)) * 0.7
    elif kind == "modes":
        upper = expit(np.stack([1.5 * x[:, 5], -1.5 * x[:, 6]]))
        noise = 0.4 * noise + 3 * ((rng.random((2, n)) < upper) - upper)
        base, effect = base + 3 * upper[0], effect + 3 * (upper[1] - upper[0])
    elif kind == "overlap":
        logit = 2.5 * x[:, 0] + 1.5 * x[:, 1]
    elif kind == "null":
        effect = np.zeros(n)
    elif kind == "stores":
        x[:, 9] = rng.integers(300, size=n)
        quality = rng.standard_normal(300)[x[:, 9].astype(int)]
        base, logit = base + 1.5 * quality, 1.4 * np.sign(quality)
    elif kind == "large":
        base = base + c[4] * (x[:, 5] > k[0]) * np.abs(x[:, 6]) + 0.5 * np.cos(x[:, 7] + x[:, 8] * x[:, 9])
        effect = effect + 0.5 * (x[:, 10] > k[1])
        noise = noise * (0.5 + expit(2 * x[:, 11]))

    treated = rng.random(n) < expit(logit)
    y0, y1 = np.stack([base, base + effect]) + noise
    return pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(p)], copy=False).assign(
        treatment=treated.astype(int),
        outcome=np.where(treated, y1, y0),
        counterfactual=np.where(treated, y0, y1),
        mu0=base,
        mu1=base + effect,
        test=np.arange(n) >= n - TEST_ROWS,
    )
