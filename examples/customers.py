"""Simulates customers.csv, and draws the README's picture from it. Run it from the top of the repository."""

import numpy as np
import pandas as pd

from ccn_tasks import FCCN

ROWS = 2000

rng = np.random.default_rng(0)
table = pd.DataFrame(
    {
        "customer": np.arange(1, ROWS + 1),
        "age": rng.integers(18, 80, ROWS),
        "region": rng.choice(["North", "South", "West"], ROWS),
        "last_year": rng.lognormal(4, 0.5, ROWS).round(),
        "arm": rng.choice(["control", "voucher"], ROWS),
    }
)
# A voucher raises what the young spend, lowers what the old spend, and makes either less sure.
treated = table["arm"] == "voucher"
log_spend = 0.7 * np.log(table["last_year"]) + treated * (55 - table["age"]) / 120
table["spend"] = np.exp(log_spend + rng.normal(0, np.where(treated, 0.4, 0.2))).round(2)
table.to_csv("examples/customers.csv", index=False)

model = FCCN().fit(table, "arm", "spend", id="customer")
axes = model.plot({"age": 25, "region": "North", "last_year": 60}, threshold=25)
axes.figure.savefig("docs/person.png", dpi=90)
