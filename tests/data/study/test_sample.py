import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from studies import shop

from ccn_tasks import InputError
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.arms import find_arms
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.from_table import make_sample

TABLE = shop(300)
RNG = np.random.default_rng(0)


def sample(table=TABLE, **roles):
    return make_sample(table, Roles("arm", "spend", **roles))


@pytest.mark.parametrize(
    ("values", "arms", "reference"),
    [
        (["1.0", "0.0", "1"], (0, 1), 0),
        ([True, False], (False, True), False),
        (["Mens E-Mail", "No E-Mail", "Womens E-Mail"], ("Mens E-Mail", "No E-Mail", "Womens E-Mail"), "No E-Mail"),
        (["a", "placebo"], ("a", "placebo"), "placebo"),
        (["a", "b"], ("a", "b"), None),
        ([1, 2], (1, 2), None),
    ],
)
def test_arms_keep_their_names_and_order_never_picks_the_reference(values, arms, reference):
    found = find_arms(pd.Series(values))
    assert found.values == arms
    assert (None if found.reference is None else found.values[found.reference]) == reference


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arm": "control"}, 'only one arm, "control"'),
        ({"arm": RNG.random(300)}, "If it is continuous"),
        ({"arm": ["rare"] * 3 + ["a", "b", "c"] * 99}, 'arm "rare" has too few: 3, from row 0'),
        ({"spend": 4.0}, '"spend" must vary'),
        ({"spend": [*TABLE["spend"][:-1], "lots"]}, 'must be numeric, but row 299 holds "lots"'),
        ({"age": [np.inf, *TABLE["age"][1:]]}, '"age" must be finite, but row 0'),
        ({"copy": np.exp(TABLE["spend"])}, '"copy" all but gives away the outcome'),
        ({"opened": TABLE["arm"].map({"control": np.nan, "E-Mail": 1.0})}, '"opened" all but gives away the treatment'),
        ({"spend": TABLE["spend"] * TABLE["member"]}, '"member" all but gives away the outcome'),
    ],
)
def test_bad_studies_are_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        sample(TABLE.assign(**change))


@pytest.mark.parametrize("formula", ["after - before", "after / before"])
def test_an_outcome_made_of_covariates_is_refused_beside_a_rare_flag(formula):
    table = shop(3000).assign(rare=np.arange(3000) // 2900 + 1)
    table[["before", "after"]] = np.random.default_rng(0).lognormal(size=(3000, 2))
    with pytest.raises(InputError, match='exactly from "after", "before"'):
        sample(table.assign(spend=table.eval(formula)))


def test_a_strong_honest_predictor_is_not_a_leak_and_a_leak_can_be_allowed():
    assert "before" in sample(TABLE.assign(before=TABLE["spend"] + RNG.normal(0, 0.3, 300))).covariates
    assert "copy" in sample(TABLE.assign(copy=TABLE["spend"]), allow=["copy"]).covariates


@pytest.mark.filterwarnings("error")
def test_a_wide_tables_hash_follows_its_rows_and_not_their_order():
    wide = TABLE.join(pd.DataFrame(np.random.default_rng(0).normal(size=(300, 120))).add_prefix("x"))
    assert sample(wide).rows_hash() == sample(wide[::-1]).rows_hash() != sample(wide[1:]).rows_hash()


def test_a_misspelt_column_gets_a_suggestion():
    with pytest.raises(InputError, match='Did you mean "spend"'):
        make_sample(TABLE, Roles("arm", "spent"))


def test_ids_and_constants_are_not_learned_from():
    table = TABLE.assign(row=RNG.permutation(300), same="x", nothing=np.nan, dollars=RNG.choice(10**6, 300, False))
    found = sample(table)
    assert found.notes["unused"] == {"id": "an id", "row": "an id", "same": "constant", "nothing": "empty"}
    assert "dollars" in found.covariates


def test_rows_without_an_arm_or_an_outcome_are_counted():
    table = TABLE.assign(arm=TABLE["arm"].mask(TABLE.index < 5), spend=TABLE["spend"].mask(TABLE.index < 12))
    left = sample(table).notes["left_out"]
    assert left["no_treatment"] == 5
    assert left["no_outcome"] == TABLE["arm"][5:12].value_counts().to_dict()


def test_too_many_categories_are_refused():
    table = shop(25_000).assign(street=[f"s{at % 11_000}" for at in range(25_000)])
    with pytest.raises(InputError, match='10,000 categories, but "street" has 11,000'):
        sample(table)


@settings(max_examples=12)
@given(st.integers(60, 299), st.sampled_from([{}, {"id": "id"}, {"cluster": "age", "design": "observational"}]))
def test_a_row_stays_on_its_side_as_the_table_grows(rows, roles):
    before = sample(TABLE[:rows], **roles)
    after = sample(**roles)
    np.testing.assert_array_equal(splits.permanent_holdout(before.key), splits.permanent_holdout(after.key)[:rows])


def test_five_repetitions_hold_out_each_cluster_once_and_whole():
    found = sample(TABLE.assign(age=TABLE["age"].mask(TABLE.index < 3)), cluster="age", design="observational")
    held = pd.DataFrame({at: splits.held_out(found.key, at) for at in range(5)})
    assert (held.sum(axis=1) == 1).all()
    assert (held[3:].groupby(TABLE["age"][3:]).nunique() == 1).all(axis=None)
    assert len(set(found.key[:3])) == 3  # a row with no cluster stands alone


def test_the_permanent_holdout_never_changes():
    held = splits.permanent_holdout(splits.label_keys(pd.Series(range(30))))
    assert np.flatnonzero(held).tolist() == [0, 1, 3, 10, 11, 19, 22]


@pytest.mark.parametrize("meaning", ["treated", "received"])
def test_one_propensity_column_is_read_as_the_counts_show(meaning):
    table = shop(2000)
    chance = np.where(table["age"] > 45, 0.85, 0.2)
    treated = RNG.random(2000) < chance
    given = chance if meaning == "treated" else np.where(treated, chance, 1 - chance)
    found = sample(table.assign(arm=np.where(treated, "E-Mail", "control"), p=given), propensity=["p"])
    np.testing.assert_allclose(found.propensity[:, found.arms.index("E-Mail")], chance)
    assert "p" not in found.covariates


def test_a_saved_sample_still_stands_for_the_rows_that_were_left_out(tmp_path):
    table = shop(200)
    table.loc[::4, "spend"] = np.nan
    facts = make_sample(table, Roles("arm", "spend")).save(tmp_path / "s.parquet")
    assert Sample.load(pd.read_parquet(tmp_path / "s.parquet"), facts).counts.sum() == pytest.approx(200)
