"""Matching text in an ONNX graph as the Python code does, ignoring spacing, case, quote style and a final full stop."""

import re
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from ccn_tasks.bundle.graph import Graph
from ccn_tasks.bundle.tensor import Tensor
from ccn_tasks.data.cells.names import cased_key, plain_punctuation
from ccn_tasks.data.cells.values import MISSING

Reader = Callable[[pd.Series], np.ndarray]  # returns each cell's code, or -1 for an unknown cell
MOST_ALTERNATIVES = 200  # in one regular expression, which keeps it within RE2's memory
_CASES = (str, str.lower, str.upper, str.title)
_SPACE = r"[\s\v\p{Z}]"
_ALSO = {"'": "\u2018\u2019", '"': "\u201c\u201d", "-": "\u2010\u2013\u2014\u2212"}
_FULL_WIDTH = 0xFEE0  # from an ASCII character to its wide form


def codes(g: Graph, text: Tensor, words: Iterable[str], read: Reader) -> Tensor:
    """Return a tensor of doubles with each string's code, as the Python function `read` would assign it.

    Spellings of `words` and of missing values are recognised, and any other string gets -1. ONNX cannot strip text or
    fold its case, so each bit of the code is found by matching a regular expression.
    """
    forms = [*MISSING, "NaN", "NaT", *words]
    forms += [word.lstrip("0") or "0" for word in forms if word.isdecimal()]
    forms += [unicodedata.normalize("NFD", word) for word in forms]
    variants = {word: [case(word) for case in _CASES] for word in forms}
    cells = sorted({each for cased in variants.values() for each in cased})
    exact = dict(zip(cells, read(pd.Series(cells, dtype="str")).tolist(), strict=True))

    patterns = {}
    for cased in variants.values():
        any_case = len({exact[each] for each in cased}) == 1
        for each in cased:
            patterns[f"(?i:{_pattern(each.lower())})" if any_case else _pattern(each)] = exact[each]
    loose = g.constant(-1.0)
    for bit in range((max(exact.values()) + 1).bit_length()):
        chosen = [pattern for pattern, code in patterns.items() if (code + 1) >> bit & 1]
        matched = g.cast(False, np.dtype(bool))
        for start in range(0, len(chosen), MOST_ALTERNATIVES):
            alternatives = "|".join(chosen[start : start + MOST_ALTERNATIVES])
            matched = matched | g.matches(text, rf"{_SPACE}*(?:{alternatives})\.*{_SPACE}*")
        loose = loose + g.double(matched) * float(1 << bit)
    listed = g.double(g.codes(text, {cell: code for cell, code in exact.items() if code >= 0}))
    return g.where(listed >= 0.0, listed, loose)


def _pattern(word: str) -> str:
    plain = plain_punctuation(cased_key(word))
    if unicodedata.is_normalized("NFD", word):
        plain = unicodedata.normalize("NFD", plain)
    pattern = "".join(map(_character, plain))
    return rf"\+?{pattern}(?:[.,]00?|[.,]0000+)?" if re.fullmatch(r"0|-?[1-9]\d*", plain) else pattern


def _character(character: str) -> str:
    if character == " ":
        return f"{_SPACE}+"
    wide = chr(ord(character) + _FULL_WIDTH) if "!" <= character <= "~" else ""
    return "[" + "".join(rf"\x{{{ord(each):x}}}" for each in character + wide + _ALSO.get(character, "")) + "]"
