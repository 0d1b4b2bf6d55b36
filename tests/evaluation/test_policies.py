from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from studies import SUPPORTS, made_up, shop

from ccn_tasks import FCCN, InputError
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.expressions.criteria import Criterion
from ccn_tasks.decision.rules import TreatmentRule
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation.inference import lotteries, remainder
from ccn_tasks.evaluation.inference.policy import along
from ccn_tasks.evaluation.policies import trees
from ccn_tasks.evaluation.policies.tree_search import Problem, best_tree

OLD = 25 / 51  # the share over 45, whom the e-mail helps by 2
NO_MAIL = 10 + 0.05 * 45 + 1 / 3


def test_rules_are_valued_beside_the_policy(judge, covers):
    table = shop(2000).assign(today=lambda t: np.where(t.region == "North", "E-Mail", "control"))
    rules = ['old: where(age > 45, "E-Mail", "control")', "today: today", 'all: "E-Mail"']
    evaluation = judge(table, rule=rules, id="id", ignore=["today"])
    found = evaluation.metrics
    assert covers(found["rules"]["old"]["value"], NO_MAIL + 2 * OLD)
    assert covers(found["rules"]["today"]["advantage"], 2 * OLD)
    assert found["rules"]["all"]["value"] == found["treat_all"]["E-Mail"]
    assert found["rules"]["all"]["advantage"] == found["advantage_over"]["E-Mail"]
    assert found["tree"]["expression"] == 'where(age > 45, "E-Mail", "control")'
    assert covers(found["tree"]["value"], NO_MAIL + 2 * OLD)
    assert 'The rule "today" is worth' in repr(evaluation)
    with pytest.raises(InputError, match='"income" is empty'):
        judge(table, rule='where(income > 9, "E-Mail", "control")')


def test_a_large_known_cost_does_not_pass_for_noise_and_stunt_the_tree(judge):
    tree = judge(shop(), 'E-Mail: y - 9 * (joined > "2024-06-01")').metrics["tree"]
    (mailed,) = (rule["if"] for rule in tree["rules"] if rule["then"] == "E-Mail")
    assert sorted(condition.split()[0] for condition in mailed) == ["age", "joined"]


def test_a_tie_goes_to_the_cheaper_arm_as_in_scoring(judge):
    table = shop().replace({"E-Mail": "a call"})
    assert judge(table, "y > -100").metrics["assigned"] == {"a call": 0, "control": 1}


def test_every_policy_keeps_to_the_open_arms(judge, covers):
    table = shop(2000).assign(fee=lambda t: np.where((t.region == "North") | (t.arm != "control"), 0.0, np.nan))
    evaluation = judge(table, "E-Mail: y - fee", eligible='E-Mail: region == "North"', rule='"E-Mail"', ignore=["fee"])
    found = evaluation.metrics
    north = table.region == "North"
    assert set(evaluation.scores.decision[~north]) == {"control"}
    assert found["rules"]["rule"]["assigned"]["E-Mail"] == pytest.approx(north.mean())
    assert found["rules"]["rule"]["value"] == found["treat_all"]["E-Mail"]
    assert covers(found["advantage_over"]["control"], 2 * OLD / 3)
    assert found["budget"]["curve"][-1]["spend"] == pytest.approx(north.mean())
    assert found["sensitivity"]["curve"][0]["estimate"] == pytest.approx(found["advantage"]["estimate"])
    assert found["distributions"]["treat_all"]["E-Mail"] == found["distributions"]["rules"]["rule"]


def test_a_discount_is_held_to_the_budget_and_so_is_the_tree(judge, covers):
    table = shop(2000)
    found = judge(table, cost="E-Mail: 0.1 * y", budget=600).metrics
    assert 590 < found["budget"]["spent"] <= 600
    assert covers(found["budget"]["spend"], 600)
    mailed = TreatmentRule(found["tree"]["expression"], Arms(("control", "E-Mail"), 0)).arms(Columns(table))
    assert 450 < (mailed * 0.1 * (12 + 0.05 * table.age + (table.region == "North"))).sum() < 630


def test_a_risk_criterion_is_valued_for_each_person_and_not_as_a_mean(judge, covers):
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    arm = rng.integers(0, 2, 3000)
    table = pd.DataFrame({"x": x, "arm": arm, "spend": 3 * x + 0.5 * arm + (1 + arm) * rng.normal(size=3000)})
    found = judge(table, "cvar(y, 0.2)").metrics
    tail = stats.norm.pdf(stats.norm.ppf(0.2)) / 0.2
    assert covers(found["treat_all"]["1"], 0.5 - 2 * tail)
    assert covers(found["current_practice"], 0.25 - 1.5 * tail)
    assert found["assigned"]["0"] == 1
    assert found["average_effect"]["1"]["low"] > 0
    assert judge(table[:300], "mean(y) / std(y)").metrics["study"]["weighs_risk"]


@pytest.mark.parametrize("seed", range(3))
def test_a_tree_with_no_split_has_the_value_of_its_arm(judge, seed):
    table = shop(400, seed).assign(spend=lambda t: np.random.default_rng(seed + 9).normal(0.4 * (t.arm != "control")))
    found = judge(table).metrics
    (rule,) = found["tree"]["rules"]
    assert found["tree"]["value_given_up"] == found["advantage_over"][rule["then"]]


@pytest.mark.parametrize("budget", [None, 25, 50, 100])
@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_the_best_of_all_trees(seed, budget):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(list(product(range(3), range(2), range(2))) * 10, columns=list("abc"), dtype=float)
    rewards = rng.normal(size=(3, len(table)))
    tests = [np.ones(len(table), bool), *(table[name] > cut for name, cut in (("a", 0), ("a", 1), ("b", 0), ("c", 0)))]

    costs = np.repeat([[0], [1], [2]], len(table), 1)

    def every(rows, depth):
        """The reward and the cost of each tree."""
        if not depth:
            return np.column_stack([rewards[:, rows].sum(1), costs[:, rows].sum(1)])
        sides = [(every(rows & test, depth - 1), every(rows & ~test, depth - 1)) for test in tests]
        return np.vstack([(yes[:, None] + no).reshape(-1, 2) for yes, no in sides])

    worth, spend = every(tests[0], 2).T
    problem = Problem(rewards, 1e-6) if budget is None else Problem(rewards, 1e-6, costs, budget)
    arms = best_tree(table, problem).arms(table)
    assert arms.sum() <= problem.budget
    assert rewards[arms, np.arange(len(table))].sum() == pytest.approx(worth[spend <= problem.budget].max(), abs=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_a_trees_expression_gives_the_trees_arms_on_the_raw_table(seed):
    rng = np.random.default_rng(seed)
    table = shop(300, seed).drop(columns="id").rename(columns={"age": "y", "income": "net: in $", "member": "if"})
    table["region"] = table.region.replace({"North": 'N "1" `a`', "South": "a: \\b"}).mask(rng.random(300) < 0.2)
    covariates = make_sample(table, Roles("arm", "spend")).covariates
    columns = covariates[[covariates.columns[seed % 5], covariates.columns[(seed + 1 + seed // 5) % 5]]]
    tree = best_tree(columns, Problem(rng.normal(size=(3, 300)), price=0.1))
    arms = Arms(("no", 'a "b"', "7"), 0)
    assert tree.splits
    np.testing.assert_array_equal(
        TreatmentRule(tree.expression(columns, arms.names), arms).arms(Columns(table)), tree.arms(columns)
    )
    assert sum(
        rule["share"] for rule in trees.rules(tree, columns, arms.names, np.ones(len(columns)))
    ) == pytest.approx(1)


@pytest.mark.parametrize("column", ["spend", "arm"])
def test_a_budget_is_for_the_rows_that_were_left_out_too(column, judge):
    table = shop(900)
    table.loc[::2, column] = None
    found = judge(table, "E-Mail: y + 5", budget=300, rule='all: "E-Mail"').metrics
    assert found["assigned"]["E-Mail"] == pytest.approx(1 / 3, abs=0.02)
    assert 285 < found["budget"]["spent"] <= 300 + 1e-6
    assert found["rules"]["all"]["spent"] == pytest.approx(900)
    assert sum(leaf["share"] for leaf in found["tree"]["rules"] if leaf["then"] == "E-Mail") <= 1 / 3 + 1e-3


def test_the_trees_table_counts_weights_and_eligibility(judge):
    table = shop().assign(w=lambda table: np.where(table["age"] > 45, 3, 1))
    evaluation = judge(table, eligible="income > 1000", weight="w")
    followed = (
        TreatmentRule(evaluation.metrics["tree"]["expression"], Arms(["control", "E-Mail"], 0)).arms(Columns(table))
        == 1
    )
    mailed = [leaf for leaf in evaluation.metrics["tree"]["rules"] if leaf["then"] == "E-Mail"]
    expected = np.average(followed & (table["income"] > 1000), weights=table["w"])
    assert 0.3 < sum(leaf["share"] * leaf["eligible"] for leaf in mailed) == pytest.approx(expected)


def test_codes_that_differ_in_leading_zeros_stay_apart(judge):
    table = shop().assign(store=np.resize(["01", "1", "2"], 600))
    found = judge(table, eligible='store == "01"').metrics
    assert found["study"]["open_to"]["E-Mail"] == pytest.approx(1 / 3)


def test_under_a_budget_the_advantage_is_over_spending_it_at_random(judge, covers):
    """The e-mail gains 5 with the old and 1 with the young, so mailing everyone would beat any policy."""
    metrics = judge(shop(2000), "E-Mail: y + 3", budget=500).metrics
    assert metrics["advantage_over"]["E-Mail"]["high"] < 0
    assert metrics["over_budget"] == ["E-Mail"]
    assert metrics["at_random"]["assigned"]["E-Mail"] == pytest.approx(0.25)
    assert covers(metrics["advantage"], 0.25 * (5 - (1 + 4 * OLD)))
    assert metrics["sensitivity"]["curve"][0]["estimate"] == pytest.approx(metrics["advantage"]["estimate"])
    assert (
        metrics["verdict"]["choice"] == "Within the budget of 500, choosing person by person beats spending at random."
    )
    ample = judge(shop(2000), "E-Mail: y + 3", budget=2000).metrics
    assert (ample["at_random"], ample["over_budget"]) == (None, [])


@pytest.mark.parametrize("seed", range(6))
def test_the_lotteries_hold_the_best_random_use_of_a_budget(seed):
    rng = np.random.default_rng(seed)
    treat_all = np.repeat(np.arange(4)[:, None], 50, 1)
    costs = rng.uniform(0, 1, (4, 50)) * rng.uniform(1, 4, (4, 1))
    utilities = rng.normal(costs)
    options = [*treat_all, costs.argmin(0)]
    spends, worths = ([along(table, arms).sum() for arms in options] for table in (costs, utilities))
    cap = rng.uniform(min(spends), max(spends))

    def total(table, lottery):
        return lottery.share * along(table, lottery.won).sum() + (1 - lottery.share) * along(table, lottery.lost).sum()

    corners = lotteries.affordable(treat_all, costs, np.ones((4, 50), bool), cap)
    best = optimize.linprog(-np.array(worths), [spends], [cap], [np.ones(5)], [1])
    assert max(total(costs, each) for each in corners) <= cap + 1e-9
    assert max(total(utilities, each) for each in corners) == pytest.approx(-best.fun)


def test_a_cvars_interval_holds_where_the_model_misses_a_curve(judge):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 4000)
    table = pd.DataFrame({"x": x, "arm": rng.integers(0, 2, 4000), "spend": x**2 + rng.normal(size=4000)})
    value = judge(table, "cvar(y, 0.1)").metrics["treat_all"]["1"]
    truth = 4 / 3 - stats.norm.pdf(stats.norm.ppf(0.1)) / 0.1
    assert value["estimate"] + 5 * value["se"] < truth < value["high"]
    assert value["estimate"] - value["low"] == pytest.approx(1.96 * value["se"], rel=0.05)  # its bias is only downwards


@pytest.mark.parametrize("text", ["mean(y) - std(y)", "cvar(y, 0.2)", "cvar(-abs(y - 3), 0.3)", "min(y, 4)"])
@pytest.mark.parametrize("kind", ["real", "bounded", "mostly zero"])
def test_a_criterion_is_the_same_on_its_nodes(kind, text):
    outcome = made_up(SUPPORTS[kind])
    criterion = Criterion(text)
    y, _ = remainder.Nodes.table(criterion, outcome, Columns(pd.DataFrame(index=range(len(outcome)))))
    on_nodes = criterion.on_nodes(y, remainder.shifted_masses(0), {})
    np.testing.assert_allclose(on_nodes, criterion.value(outcome.law, {})[0], atol=0.03 * outcome.std().max())


@pytest.mark.parametrize("kind", SUPPORTS)
def test_a_quantile_on_the_nodes_is_within_one_node_of_its_own(kind):
    outcome = made_up(SUPPORTS[kind])
    y = outcome.quantile(stats.norm.cdf(remainder.NORMAL_SCORES)[:, None])
    quantile = Criterion("quantile(y, 0.2)").on_nodes(y, remainder.shifted_masses(0), {})
    low, high = outcome.quantile(stats.norm.cdf(stats.norm.ppf(0.2) + np.array([[-0.08], [0.08]])))
    assert np.all((low - 1e-9 <= quantile) & (quantile <= high + 1e-9))


def test_a_quantiles_sensitivity_is_that_of_the_tilted_distribution(judge):
    """Each arm is ahead by 1 for half of the people. The advantage is gone once each median has moved by 0.5."""
    rng = np.random.default_rng(0)
    x, arm = rng.integers(0, 2, (2, 6000))
    table = pd.DataFrame({"x": x, "arm": arm, "spend": rng.normal(x == arm)})
    # Half of the people follow the model, and for the rest, the mass above the cut is 1 / strength of the model's.
    strength = optimize.brentq(lambda s: (1 + 1 / s) * stats.norm.sf(-0.5) / 2 - 0.5, 1, 10)
    metrics = judge(table, "quantile(y, 0.5)").metrics
    assert metrics["sensitivity"]["to_overturn"] == pytest.approx(strength, rel=0.1)


def test_a_leaf_names_only_the_tighter_of_two_cuts_on_one_side():
    inner = trees.Branch(trees.Split("age", ">", 60.0), trees.Leaf(1), trees.Leaf(0))
    tree = trees.Branch(trees.Split("age", ">", 30.0), inner, trees.Leaf(1))
    conditions = [words for words, _, _ in tree.leaves(pd.DataFrame({"age": [20, 40, 70]}))]
    assert conditions == [["age > 60"], ["age > 30", "age ≤ 60"], ["age ≤ 30"]]


@pytest.mark.parametrize("differs", [False, True])
def test_a_ranking_is_compared_with_the_best_lottery_and_not_with_the_dearest_arm(judge, differs):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=3000), "arm": rng.choice(["control", "cheap", "dear"], 3000)})
    table["spend"] = (table.arm != "control") * (1 + differs * table.x) + rng.normal(size=3000)
    found = judge(table, cost={"cheap": 1, "dear": 6}, budget=700).metrics["budget"]
    assert found["beats_chance"] == differs
    assert [point["spend"] for point in found["lottery"]] == pytest.approx([0, 1, 6])
    assert [point["gain"] for point in found["lottery"]] == pytest.approx([0, 1, 1], abs=0.12)


def test_an_evaluation_refuses_a_cost_that_it_would_ignore():
    with pytest.raises(InputError, match="put it in the utility"):
        FCCN().evaluate(shop(200), "arm", "spend", cost=5)
