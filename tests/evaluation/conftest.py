import numpy as np
import pytest

from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.goal import Goal, columns_used
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation import cross_fitting
from ccn_tasks.settings import Settings


@pytest.fixture(scope="session")
def stand_in(stand_ins):
    return stand_ins.StandIn


@pytest.fixture(scope="session")
def judge(stand_in):
    """Evaluates a table of "arm" and "spend"."""

    def run(table, utility=None, cost=None, budget=None, *, eligible=None, rule=None, subgroups=(), **roles):
        personal = columns_used(utility, cost, eligible, rule=rule)
        sample = make_sample(table, Roles("arm", "spend", **roles), personal=personal)
        goal = Goal.of(sample.arms, utility, cost, budget, eligible=eligible, rule=rule)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cross_fitting, "fit", lambda sample, settings, **options: stand_in(sample))
            return cross_fitting.evaluate(sample, goal, Settings(), subgroups)

    return run


@pytest.fixture(scope="session")
def covers():
    """With room to spare, so that a test is not failed by the one run in twenty."""
    return lambda interval, value: bool(np.abs(interval["estimate"] - value) <= 3 * interval["se"])
