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
            scores = self.bundle.decide(model_input, **self.options)
        except InputError as error:  # the server tells its caller of no other kind of error, and may log this
            raise MlflowException.invalid_parameter_value(error.public) from None
        # The server would write NaN, which is not JSON. It writes pandas' own missing value as null.
        for name in scores.columns[scores.isna().any()]:
            scores[name] = scores[name].astype("Float64" if scores[name].dtype.kind == "f" else "string")
        return scores


set_model(Decide())
