"""The result of fitting one outcome, which the joint fit of several outcomes builds on."""

from typing import NamedTuple

import pandas as pd

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.units import Panel
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.nn.g import Given
from ccn_tasks.model.stacks.lesson import StackOutput


class Trained(NamedTuple):
    """The fitted model of one outcome, with its training rows and its held-out predictions for them."""

    model: Fitted
    index: pd.Index  # the sample's label for each of the rows
    rows: Rows
    held_out: StackOutput
    told: Given  # the inputs of the network g for each row
    panel: Panel | None
