"""The code of an MLflow model. MLflow copies this file into the model, and runs it to load that."""

from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

from ccn_tasks.bundle.scorer import load
from ccn_tasks.errors import InputError


class Decide(PythonModel):
    """A bundle whose `predict` is `decide`. The model's config holds the options."""

    def load_context(self, context: Any) -> None:
        self.bundle = load(context.artifacts["bundle"])
        self.options = context.model_config or {}

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        try:
            scores = self.bundle.decide(self._with_whole_ids(model_input), **self.options)
        except InputError as error:  # the server tells its caller of no other kind of error, and may log this
            raise MlflowException.invalid_parameter_value(error.public) from None
        # The server would write NaN, which is not JSON. It writes pandas' own missing value as null.
        for name in scores.columns[scores.isna().any()]:
            scores[name] = scores[name].astype({"f": "Float64", "i": "Int64"}.get(scores[name].dtype.kind, "string"))
        return scores

    def _with_whole_ids(self, table: pd.DataFrame) -> pd.DataFrame:
        """Beside a missing id, MLflow has turned integers into floats before the model sees them."""
        name = self.options.get("id") or self.bundle.id
        if name not in table or table[name].dtype != float or not table[name].hasnans:
            return table
        ids = table[name].dropna()
        if (ids.abs() >= 2**53).any():
            raise InputError("Beside a missing id, MLflow rounds an id of 16 digits or more. Send the ids as text.")
        return table.astype({name: "Int64"}) if (ids == ids.round()).all() else table


set_model(Decide())
