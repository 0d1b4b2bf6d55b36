"""Roles, settings and reading options are declared once, and reach every interface."""

import inspect
from dataclasses import dataclass, fields

import pytest
from sklearn.base import clone

from ccn_tasks import CCN, FCCN, InputError, cli
from ccn_tasks.commands.console import picked
from ccn_tasks.data.files.options import Reading
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.options import option, options_of
from ccn_tasks.settings import Settings
from ccn_tasks.study import Study

FIT = ["fit", "t.csv", "-o", "bundle", "--treatment", "arm", "--outcome", "y"]


def test_a_declaration_gives_the_flag_its_name_type_and_default():
    @dataclass(frozen=True)
    class Trial:
        dose: bool = option("an amount", False)
        top_up: float | None = option("a number", None)
        kind: str = option("a choice", "A", choices=("A", "b"))

    def parsed(*flags):
        parser = cli.Parser()
        cli.add_flags(parser, Trial)
        return Trial(**picked(parser.parse_args(flags), Trial))

    assert parsed() == Trial()
    assert parsed("--dose", "--top-up", "2", "--kind", "B") == Trial(True, 2.0, "b")


def test_flags_and_study_keys_give_the_same_roles_and_settings():
    flags = ["--covariate=a", "--covariate=b", "--propensity=drug:p", "--event=e", "--horizon=5", "--reference=no"]
    given = cli._parser().parse_args([*FIT, *flags, "--method=ccn", "--outcome-type=count", "--first-year=1900"])
    keys = {"covariates": ["a", "b"], "propensity": {"drug": "p"}, "event": "e", "horizon": "5", "reference": "no"}
    keys |= {"settings": {"method": "CCN", "outcome_type": "count"}, "reading": {"first_year": "1900"}}
    study = Study(table="t.csv", treatment="arm", outcome="y", **keys)
    assert Roles(**picked(given, Roles)) == study.roles
    assert (study.roles.propensity, study.roles.horizon) == (["drug:p"], 5.0)
    assert Settings(**picked(given, Settings)) == study.settings == Settings(method="CCN", outcome_type="count")
    assert Reading(**picked(given, Reading)) == study.reading == Reading(first_year=1900)


def test_the_estimators_take_each_setting_as_scikit_learn_expects():
    settings = {field.name for field in fields(Settings)} - {"method"}
    assert set(FCCN().get_params()) == settings | {"reference", "learners"}
    assert set(inspect.signature(CCN).parameters) == settings - {"alpha", "beta"} | {"reference", "learners"}
    assert repr(clone(FCCN(alpha=0.5)).set_params(seed=3)) == "FCCN(alpha=0.5, seed=3)"
    assert all(f"{name}=" in FCCN.__doc__ for name in settings)
    with pytest.raises(TypeError, match="alpha"):
        CCN(alpha=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Settings(members=2.5), "members must be a whole number from 2 to 32, but it is 2.5"),
        (lambda: Settings(members=None), "members must be a whole number"),
        (lambda: Settings(alpha=float("nan")), "alpha must be a number from 0"),
        (lambda: Reading(dates="iso"), 'dates must be one of "day-first", "month-first"'),
        (lambda: Reading(first_year=19), "first_year must be a whole number from 1700 to 2100"),
    ],
)
def test_a_value_outside_its_declaration_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def single_flags():
    commands = next(action for action in cli._parser()._actions if action.dest == "command").choices
    for command, parser in commands.items():
        for action in parser._actions:
            if action.option_strings and action.nargs is None and action.default != []:
                yield command, action.option_strings, next(iter(action.choices or ["1"]))


def test_every_flag_that_takes_one_value_refuses_a_second(capsys):
    flags = list(single_flags())
    assert {"--treatment", "--output", "--budget", "--port"} < {names[-1] for _, names, _ in flags}
    for command, names, value in flags:
        with pytest.raises(SystemExit, match="2"):
            cli.main([command, names[0], value, f"{names[-1]}={value}"])
        assert f"{names[-1]}: takes one value, but was given" in capsys.readouterr().err


def test_a_flag_that_takes_several_values_may_be_repeated():
    for role in options_of(Roles):
        if role.repeated:
            flag = f"--{role.flag or role.name}"
            given = getattr(cli._parser().parse_args([*FIT, flag, "a", flag, "b"]), role.name)
            assert given == ["y"] * (flag in FIT) + ["a", "b"]
