import numpy as np
import pandas as pd
import pytest
from studies import clinic

from ccn_tasks import InputError
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample


def waiting_list(people=200):
    """Those who live long enough get a transplant, which does nothing."""
    rng = np.random.default_rng(0)
    life, wait = rng.integers(2, 300, (2, people))
    person = pd.DataFrame({"id": np.arange(people), "age": rng.integers(30, 70, people)})
    before = person.assign(start=0, stop=np.minimum(life, wait), transplant=0, died=1 * (life <= wait))
    after = person.assign(start=wait, stop=life, transplant=1, died=1)[life > wait]
    return pd.concat([before, after]).sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.mark.parametrize(
    ("change", "roles", "column"),
    [
        (lambda t: t, {}, "id"),
        (lambda t: t, {"id": "id"}, "id"),
        (lambda t: t, {"cluster": "id", "ignore": ["start"]}, "id"),
        (lambda t: t, {"ignore": ["id", "start"]}, "id"),
        (lambda t: t.rename(columns={"id": "patient"}).astype(str), {}, "patient"),
        (lambda t: t.assign(stop=t.stop - t.start).drop(columns="start"), {}, "id"),
    ],
)
def test_an_arm_that_changes_during_follow_up_is_refused(change, roles, column):
    table = waiting_list()
    with pytest.raises(
        InputError, match=f'changes for {table.transplant.sum()} people whose rows share "{column}".*immortal'
    ):
        make_sample(change(table), Roles("transplant", "stop", event="died", **roles))


@pytest.mark.parametrize("role", ["id", "cluster"])
def test_two_eyes_of_one_person_may_have_different_arms(role):
    rng = np.random.default_rng(0)
    eyes = pd.DataFrame({"id": np.arange(400) // 2, "laser": np.arange(400) % 2, "risk": rng.integers(0, 9, 400)})
    eyes = eyes.assign(months=rng.integers(1, 60, 400), blind=rng.integers(0, 2, 400))
    assert len(make_sample(eyes, Roles("laser", "months", event="blind", **{role: "id"}))) == 400


@pytest.mark.parametrize(("name", "ignored"), [("joined", []), ("entry", ["entry"])])
def test_late_entry_is_refused(name, ignored):
    rng = np.random.default_rng(0)
    table = clinic(600).assign(**{name: rng.uniform(0, 60, 600)})
    roles = Roles("arm", "days", id="id", event="died", ignore=ignored)
    assert len(make_sample(table, roles)) == 600
    entered = table[table["days"] > table[name]]
    with pytest.raises(InputError, match=f'never below "{name}", which looks like the time of entry'):
        make_sample(entered, roles)
    assert len(make_sample(entered, Roles("arm", "days", id="id", event="died", allow=[name]))) == len(entered)
