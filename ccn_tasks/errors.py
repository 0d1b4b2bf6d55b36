"""The error that users can act on, and the wording that its messages share."""

import difflib
import json
import re
from collections.abc import Iterable

_PRIVATE = re.compile("\x02(.*?)\x03", re.DOTALL)


class InputError(ValueError):
    """A fault in a table, an option or an expression, which the user can fix. It is a `ValueError`.

    Its message may quote cells of the user's rows. Log `public`, which does not.

    >>> error = InputError(f"Row 3 holds {cell('forty')}.")
    >>> str(error), error.public
    ('Row 3 holds "forty".', 'Row 3 holds (withheld).')
    """

    def __str__(self) -> str:
        return _PRIVATE.sub(r"\1", self.args[0])

    @property
    def public(self) -> str:
        """The message with any values from the user's rows replaced by "(withheld)"."""
        return _PRIVATE.sub("(withheld)", self.args[0])

    @property
    def detail(self) -> str:
        """The whole message, with values from the user's rows. A copy made by `withheld` keeps it too."""
        return vars(self).get("_detail", str(self))

    def withheld(self) -> "InputError":
        """Return a copy of this error whose message is safe to log, since it shows no values from the user's rows."""
        safe = type(self)(self.public)
        vars(safe)["_detail"] = self.detail
        return safe


class SetupError(InputError):
    """A fault in the study, the bundle or the place for results, and so not in the table that is being read."""


def quote(name: object) -> str:
    """Quote text for a message, with control characters made visible."""
    text = str(name)
    return json.dumps(text if len(text) <= 120 else text[:117] + "...", ensure_ascii=False)


def private(text: object) -> str:
    """Mark part of an `InputError` message as possibly showing a row's content, so that `public` withholds it."""
    return "\x02" + re.sub("[\x00-\x1f]", " ", str(text)) + "\x03"


def cell(value: object) -> str:
    """Quote a value from the user's rows for an `InputError` message, and mark it to be withheld from logs."""
    return private(quote(value))


def listing(names: Iterable[object], most: int = 12) -> str:
    """Return the first `most` names, quoted and joined by commas, and then a count of any others."""
    quoted = [quote(name) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return ' Did you mean "X"?' for the choice most like `word`, or an empty string if none is close."""
    folded = {choice.casefold(): choice for choice in choices}
    near = difflib.get_close_matches(word.casefold(), folded, n=1)
    return f" Did you mean {quote(folded[near[0]])}?" if near else ""
