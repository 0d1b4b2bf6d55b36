"""Showing the options that a method takes through `**` in its signature, so that `help` and tab completion see them."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import MISSING, fields
from functools import wraps
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def spelt_out(*declaring: type, but: Collection[str] = ()) -> Callable[[Method], Method]:
    """Return a decorator that shows these dataclasses' optional fields in a method's signature, in place of `**`."""

    def decorate(method: Method) -> Method:
        signature = inspect.signature(method)
        *own, _ = signature.parameters.values()
        added = [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
            for kind in declaring
            for field in fields(kind)
            if field.default is not MISSING and field.name not in (*signature.parameters, *but)
        ]
        cast(Any, method).__signature__ = signature.replace(parameters=[*own, *added])
        return method

    return decorate


def also_as_in_sklearn(method: Method) -> Method:
    """Let `method(X, treatment, outcome)` also be called as `method(X, y, treatment=...)`, as scikit-learn does."""

    @wraps(method)
    def routed(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if "treatment" in keywords and len(arguments) == 2:
            return method(self, arguments[0], outcome=arguments[1], **keywords)
        return method(self, *arguments, **keywords)

    return cast(Method, routed)
