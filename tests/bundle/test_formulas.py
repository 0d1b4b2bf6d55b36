import numpy as np
import onnxruntime
import pytest
from studies import SUPPORTS, made_up

from ccn_tasks.bundle.graph import Graph
from ccn_tasks.bundle.tensor import DOUBLE
from ccn_tasks.decision.expressions.criteria import Criterion
from ccn_tasks.outcome.law import Law

V = np.array([0.0, 0.3, 1.0, 2.0, 2.5])
MEANS = ["y > 0.5", "(y >= 2) - 3 * (y == 3)", "y < 1e200", "7", "y >= v", "max(y - v, 0)", "-exp(-y / 4)"]
RISKS = ["cvar((v - 0.5) * y, 0.1)", "quantile(y, 0.1 + v / 3) - std(y)", "cvar(-abs(y - v), 0.3)"]


@pytest.mark.parametrize("support", SUPPORTS.values(), ids=SUPPORTS)
@pytest.mark.parametrize("text", MEANS + RISKS)
def test_a_graph_finds_the_same_expected_utility_as_numpy(text, support):
    law = made_up(support).law
    g = Graph()
    utility = Criterion(text)
    parts = [getattr(law, name) for name in ("weight", "location", "scale", "mass")]
    written = Law(g, support, *(None if part is None else g.single(part) for part in parts))
    v = g.input("v", DOUBLE)
    v.shape = V.shape
    with np.errstate(all="ignore"):
        model = g.model({"utility": utility.value(written, {"v": v})})
    (found,) = onnxruntime.InferenceSession(model).run(None, {"v": V})
    np.testing.assert_allclose(found, utility.value(law, {"v": V}), 1e-5, 2e-5)
