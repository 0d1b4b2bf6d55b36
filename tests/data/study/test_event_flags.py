"""A censored time that comes without its event flag."""

import numpy as np
import pandas as pd
import pytest

from ccn_tasks import InputError
from ccn_tasks.designs.responses import event_flags

Y = np.random.default_rng(0).uniform(20, 60, 120)


def check(outcome, flag, cells):
    return event_flags.check(pd.DataFrame({flag: np.resize(cells, len(Y))}), Y, outcome)


@pytest.mark.parametrize(
    ("outcome", "flag", "cells"),
    [
        ("time", "status", [0, 1]),
        ("time", "status", [1, 2]),
        ("futime", "fustat", ["0", "1"]),
        ("days", "cens", [True, False]),
        ("OS_MONTHS", "OS_STATUS", ["0:LIVING", "1:DECEASED"]),
        ("days_to_death", "vital_status", ["Alive", "Dead"]),
        ("survivalTime", "event", ["censored", "relapse", "transplant", "withdrew"]),
        ("tenure", "Churn", ["Yes", "No"]),
        ("ptime", "pstat", [0, 1]),
    ],
)
def test_plain_names_and_values_are_refused(outcome, flag, cells):
    with pytest.raises(InputError, match=f'"{flag}" like its event flag.*--allow'):
        check(outcome, flag, cells)


@pytest.mark.parametrize(
    ("outcome", "flag", "cells"),
    [
        ("hours", "status", ["single", "married"]),
        ("hours", "status", [0, 1]),
        ("time", "status", ["single", "married"]),
        ("time", "status", [1, 2, 3]),
        ("study_hours", "d1", [0, 1]),
        ("time", "d", [0, 1]),
        ("overtime", "status", [0, 1]),
        ("sick_days", "status", [0, 1]),
        ("commute_time", "event", [0, 1]),
        ("duration", "default", ["yes", "no"]),
        ("graft_days", "graft_status", [0, 1]),
        ("time", "how", ["censored", "moved"]),
    ],
)
def test_anything_less_is_only_a_warning(outcome, flag, cells):
    (warning,) = check(outcome, flag, cells)
    assert f'"{flag}" like its event flag' in warning


@pytest.mark.parametrize(("outcome", "flag"), [("time", "smoker"), ("wage", "status"), ("hours", "marital_status")])
def test_one_name_alone_is_nothing(outcome, flag):
    assert check(outcome, flag, [0, 1]) == []
