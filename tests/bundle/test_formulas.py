import numpy as np
import onnx
import onnxruntime
import pytest
from studies import SUPPORTS, made_up

from ccn_tasks.arrays import NUMPY
from ccn_tasks.bundle import runtime
from ccn_tasks.bundle.graph import Graph
from ccn_tasks.bundle.tensor import DOUBLE
from ccn_tasks.decision.engines.benefit import leads
from ccn_tasks.decision.expressions.criteria import Criterion
from ccn_tasks.outcome.law import Law

V = np.array([0.0, 0.3, 1.0, 2.0, 2.5])
MEANS = ["y > 0.5", "(y >= 2) - 3 * (y == 3)", "y < 1e200", "7", "y >= v", "max(y - v, 0)", "-exp(-y / 4)"]
RISKS = ["cvar((v - 0.5) * y, 0.1)", "quantile(y, 0.1 + v / 3) - std(y)", "cvar(-abs(y - v), 0.3)"]


def in_graph(g, law):
    parts = [getattr(law, name) for name in ("weight", "location", "scale", "mass")]
    return Law(g, law.support, *(None if part is None else g.single(part) for part in parts))


@pytest.mark.parametrize("support", SUPPORTS.values(), ids=SUPPORTS)
@pytest.mark.parametrize("text", MEANS + RISKS)
def test_a_graph_finds_the_same_expected_utility_as_numpy(text, support):
    law = made_up(support).law
    g = Graph()
    utility = Criterion(text)
    written = in_graph(g, law)
    v = g.input("v", DOUBLE)
    v.shape = V.shape
    with np.errstate(all="ignore"):
        model = g.model({"utility": utility.value(written, {"v": v})})
    (found,) = onnxruntime.InferenceSession(model).run(None, {"v": V})
    np.testing.assert_allclose(found, utility.value(law, {"v": V}), 1e-5, 2e-5)


@pytest.mark.parametrize("support", SUPPORTS.values(), ids=SUPPORTS)
@pytest.mark.parametrize("text", ["y * v", "y - v", "-y * v", "min(y, v)", "max(y - v, 0)"])
def test_a_graph_finds_the_same_bounds_on_benefit_as_numpy_where_utilities_tie_at_zero(text, support):
    laws = [made_up(support, seed=seed).law for seed in (0, 1)]
    payoffs = [Criterion(text).payoff] * 2
    g = Graph()
    v = g.input("v", DOUBLE)
    v.shape = V.shape
    with np.errstate(all="ignore"):
        model = g.model({"bounds": leads([in_graph(g, law) for law in laws], payoffs, {"v": v})})
        expected = leads(laws, payoffs, {"v": V})
    np.testing.assert_allclose(runtime.session(model).run(None, {"v": V})[0], expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_scalings_and_selections_fold_into_one_product_with_the_same_result(seed):
    rng = np.random.default_rng(seed)
    scale, shift = rng.normal(size=(2, 3, 1))
    weights = rng.normal(size=(2, 4, 5))
    chosen = rng.permutation(3)[:2]

    def formula(xp, columns):
        x = xp.single(xp.stack(columns))
        features = xp.concatenate([x * scale - shift, xp.take(x + shift, chosen)])
        return xp.tanh(xp.affine(weights[0], features)) * xp.affine(weights[1], features)

    g = Graph()
    cells = dict(zip("abc", rng.normal(size=(3, 50)), strict=True))
    graph = g.model({"out": formula(g, [g.input(name, DOUBLE) for name in cells])})
    np.testing.assert_allclose(runtime.run(graph, cells, 50)["out"], formula(NUMPY, list(cells.values())), atol=1e-4)
    operators = [node.op_type for node in onnx.load_from_string(graph).graph.node]
    assert (operators.count("Gemm"), operators.count("Mul"), operators.count("Gather")) == (1, 1, 0)
