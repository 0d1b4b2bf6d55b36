"""Whether labels that differ only in letter case are one label, like north and North, or several, like Aa and aa."""

import re
from collections.abc import Collection, Sequence

TYPO_SHARE = 0.05  # of a short label's rows: other spellings that are together rarer than this are typos
_SHORT_WORDS = ("no", "on", "ok")
_ALLELES = re.compile(r"(?:(.)\1+)+")


def is_one_label(folded: str, counts: Collection[int]) -> bool:
    """Whether the spellings of a case-folded label mean the same. `counts` has the rows of each spelling."""
    if len(counts) == 1:
        return True
    if is_genotype(folded):
        return False
    is_word = len(_letters(folded)) > 2 or folded in _SHORT_WORDS
    return is_word or max(counts) > (1 - TYPO_SHARE) * sum(counts)


def is_genotype(text: str) -> bool:
    """Whether each letter comes twice or more, as in Aa, A/a and AaBb, where case carries meaning."""
    return _ALLELES.fullmatch(_letters(text.casefold())) is not None


def unclear_pair(labels: Sequence[str]) -> tuple[str, str] | None:
    """Two of a column's labels that were kept apart but may mean the same, such as M and m beside F.

    A and a, with nothing else, can only be two labels.
    """
    first: dict[str, str] = {}
    for text in labels if len(labels) > 2 else ():
        other = first.setdefault(text.casefold(), text)
        if other != text and not is_genotype(text):
            return other, text
    return None


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text))
