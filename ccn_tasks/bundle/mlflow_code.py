"""The code of the MLflow model. MLflow copies this file into the saved model, and runs it when loading the model."""

from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel

from ccn_tasks.bundle.scorer import load
from ccn_tasks.errors import InputError


class Decide(PythonModel):
    """An MLflow model whose `predict` calls a bundle's `decide`, with the options in the model's config."""

    def load_context(self, context: Any) -> None:
        self.bundle = load(context.artifacts["bundle"])
        self.options = context.model_config or {}

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        try:
            scores = self.bundle.decide(self._with_whole_ids(model_input), **self.options)
        except InputError as error:  # the only kind of error that the server reports to its caller. It may be logged
            raise MlflowException.invalid_parameter_value(error.public) from None
        # The server would write NaN, which is not JSON. It writes pandas' own missing value as null.
        for name in scores.columns[scores.isna().any()]:
            scores[name] = scores[name].astype({"f": "Float64", "i": "Int64"}.get(scores[name].dtype.kind, "string"))
        return scores

    def _with_whole_ids(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the table with its id column as integers again, if MLflow made it floats because an id was missing.

        Raise InputError if an id is so large that the conversion to float may have rounded it.
        """
        name = self.options.get("id") or self.bundle.id
        if name not in table or table[name].dtype != float or not table[name].hasnans:
            return table
        ids = table[name].dropna()
        if (ids.abs() >= 2**53).any():
            raise InputError("If any id is missing, MLflow rounds ids of 16 digits or more. Send the ids as text.")
        return table.astype({name: "Int64"}) if (ids == ids.round()).all() else table


set_model(Decide())
