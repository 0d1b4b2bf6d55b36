"""The examples in the docstrings run, and give what they show."""

import doctest
import sys

import pytest

from ccn_tasks import CCN, FCCN, InputError, read_table, write_scores

# A class's methods go on from its own example, so that few models need be fitted.
STORIES = {
    "CCN": [CCN, CCN.fit, CCN.predict, CCN.effect],
    "FCCN": [FCCN],
    "read_table": [read_table],
    "write_scores": [write_scores],
    "InputError": [InputError],
}


@pytest.mark.parametrize("name", STORIES)
def test_the_examples_run(name):
    parser = doctest.DocTestParser()
    assert all(parser.get_examples(each.__doc__) for each in STORIES[name])
    text = "\n\n".join(each.__doc__ for each in STORIES[name])
    names = vars(sys.modules[STORIES[name][0].__module__])
    assert not doctest.DocTestRunner().run(parser.get_doctest(text, dict(names), name, None, 0)).failed
