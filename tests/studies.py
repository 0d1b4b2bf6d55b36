"""Small simulated studies with known answers."""

import numpy as np
import pandas as pd

from ccn_tasks.arrays import NUMPY
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import make_law
from ccn_tasks.outcome.support import Support


def shop(rows=600, seed=0, start=0):
    """A table as people have them. The e-mail helps the old by 2, and harms the young by 2."""
    rng = np.random.default_rng(seed)
    age, region = rng.integers(20, 71, rows), rng.choice(["North", "South", "East"], rows)
    arm = rng.choice(["control", "E-Mail"], rows)
    y = 10 + 0.05 * age + (region == "North") + np.where(age > 45, 2, -2) * (arm != "control") + rng.normal(size=rows)
    return pd.DataFrame(
        {
            "id": [f"{at:05}" for at in range(start, start + rows)],
            "arm": arm,
            "spend": y.round(3),
            "age": age,
            "income": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(8, 1.5, rows).round(2)),
            "region": region,
            "joined": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 365, rows), unit="D"),
            "member": rng.random(rows) < 0.4,
        }
    )


def raw_inputs(table):
    inputs = {name: table[name].to_numpy(float) for name in ("age", "income", "member")}
    days = (table["joined"] - pd.Timestamp(0)).dt.days.to_numpy(float)
    return inputs | {"joined": days, "region": table["region"].to_numpy(object)}


def linear(rows=800, seed=0, arms=2):
    """Confounded by x0. Arm a adds a * (1 + x1)."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 4))
    arm = (0.5 * x[:, :1] * np.linspace(-1, 1, arms) + rng.gumbel(size=(rows, arms))).argmax(1)
    return x, arm, x[:, 0] + arm * (1 + x[:, 1]) + 0.5 * rng.normal(size=rows)


SUPPORTS = {
    "real": Support(3.0, 2.0),
    "bounded": Support(0.5, 0.3, low=0.0, high=1.0),
    "skewed": Support(1.0, 0.7, log=True, low=0.0, high=5000.0),
    "mostly zero": Support(1.0, 0.7, log=True, low=0.0, atoms=(0.0,)),
    "count": Support(1.0, 0.6, log=True, low=0.0, step=1.0, atoms=(0.0,)),
    "tenths": Support(2.0, 0.4, step=0.1),
    "binary": Support(0.5, 0.5, atoms=(0.0, 1.0), body=False),
}


def made_up(support, rows=5, seed=0, members=2, components=3):
    """A distribution with random parameters."""
    rng, k = np.random.default_rng(seed), components * support.body
    chance = rng.dirichlet(np.ones(len(support.atoms) + k), (members, rows)).transpose(0, 2, 1)
    location, scale = rng.normal(0, 0.7, (members, k, rows)), rng.uniform(0.5, 1.2, (members, k, rows))
    return Distribution(make_law(NUMPY, support, chance, location, scale), np.ones(members) / members)


def hazard(risk, treated):
    return np.exp(0.8 * np.asarray(risk) - 0.7 * np.asarray(treated)) / 100


def clinic(rows=1500, seed=0):
    """Exponential times. Those at most risk also leave soonest, which misleads Kaplan-Meier, and all leave at 150."""
    rng = np.random.default_rng(seed)
    risk, treated = rng.uniform(-1.7, 1.7, rows), rng.random(rows) < 0.5
    time = rng.exponential(1 / hazard(risk, treated))
    left = np.minimum(rng.exponential(200 * np.exp(-0.9 * risk)), 150)
    table = pd.DataFrame({"id": seed * 100_000 + np.arange(rows), "risk": risk, "age": rng.integers(30, 80, rows)})
    return table.assign(arm=np.where(treated, "drug", "control"), days=np.minimum(time, left), died=1 * (time <= left))


def accounts(rows=1200, seed=0):
    """A call raises the revenue of the old, and everyone's churn. All noise has a correlation of 0.7."""
    rng = np.random.default_rng(seed)
    age, called = rng.uniform(-1, 1, rows), rng.random(rows) < 0.5
    noise = rng.multivariate_normal(np.zeros(3), 0.7 + 0.3 * np.eye(3), rows).T
    table = pd.DataFrame({"id": seed * 100_000 + np.arange(rows), "age": age, "plan": rng.choice(["a", "b"], rows)})
    return table.assign(
        arm=np.where(called, "call", "control"),
        revenue=10 + age + 3 * age * called + 2 * noise[0],
        churned=1 * (noise[1] > 0.8 - 0.5 * called),
        refunds=3 + noise[2],
    )


def offers(rows=1500, seed=0):
    """Taking it adds 2 + 2 * age. Only the invited can, and the more so the better they would do anyway."""
    rng = np.random.default_rng(seed)
    age, noise = rng.uniform(-1, 1, rows), rng.normal(size=rows)
    invited = rng.random(rows) < 0.5 + 0.2 * age
    took = invited & (rng.random(rows) < 1 / (1 + np.exp(-2 * noise)))
    table = pd.DataFrame({"age": age, "town": rng.choice(["a", "b"], rows), "took": np.where(took, "yes", "no")})
    return table.assign(arm=np.where(invited, "invite", "control"), saved=age + took * (2 + 2 * age) + noise)


def best_discount(age):
    return 15 + 8 * np.asarray(age)


def sales(age, discount):
    return 10 + 2 * np.asarray(age) - ((discount - best_discount(age)) / 10) ** 2


def discounts(rows=600, seed=0):
    """Sales peak at a discount that rises with age, and the old got more. Nobody in town b had over 15."""
    rng = np.random.default_rng(seed)
    age, town = rng.uniform(-1, 1, rows), rng.choice(["a", "b"], rows, p=[0.75, 0.25])
    discount = np.where(town == "a", 30, 15) * rng.beta(1.2 + 0.3 * age, 1.2 - 0.3 * age)
    discount = np.where(rng.random(rows) < 0.15, 0, discount.round(2))
    table = pd.DataFrame({"id": seed * 100_000 + np.arange(rows), "age": age, "town": town, "discount": discount})
    return table.assign(
        sales=sales(age, discount) + rng.normal(0, 0.5, rows), left=1 * (rng.random(rows) > discount / 30)
    )
