"""What the fit of one outcome hands on to the fit of several."""

from typing import NamedTuple

import pandas as pd

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.nn.g import Given
from ccn_tasks.model.stacks.lesson import Answers


class Trained(NamedTuple):
    """The model of one outcome, and what it made of its training rows while they were held out."""

    model: Fitted
    index: pd.Index  # the sample's label for each of the rows
    rows: Rows
    held_out: Answers
    told: Given  # what g was told of each
