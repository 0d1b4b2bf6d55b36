import numpy as np
import onnxruntime
import pytest
from studies import SUPPORTS, made_up

from ccn_tasks.bundle.graph import DOUBLE, Graph
from ccn_tasks.decision.expectation import expected
from ccn_tasks.decision.language import Expression
from ccn_tasks.outcome.law import Law

V = np.array([0.0, 0.3, 1.0, 2.0, 2.5])


@pytest.mark.parametrize("support", SUPPORTS.values(), ids=SUPPORTS)
@pytest.mark.parametrize("text", ["y > 0.5", "(y >= 2) - 3 * (y == 3)", "y < 1e200", "7", "y >= v", "max(y - v, 0)"])
def test_a_graph_finds_the_same_expected_utility_as_numpy(text, support):
    law, g, utility = made_up(support).law, Graph(), Expression(text)
    parts = [getattr(law, name) for name in ("weight", "location", "scale", "mass")]
    written = Law(g, support, *(None if part is None else g.single(part) for part in parts))
    v = g.input("v", DOUBLE)
    v.shape = V.shape
    with np.errstate(all="ignore"):
        model = g.model({"utility": expected(written, utility, {"v": v})})
    (found,) = onnxruntime.InferenceSession(model).run(None, {"v": V})
    np.testing.assert_allclose(found, expected(law, utility, {"v": V}), atol=2e-5)
