"""Whether labels that differ only in letter case are one label, like north and North, or several, like Aa and aa."""

import re
from collections.abc import Collection, Sequence

TYPO_SHARE = 0.05  # if a short label's other spellings together have less than this share of its rows, they are typos
_SHORT_WORDS = ("no", "on", "ok")
_ALLELES = re.compile(r"(?:(.)\1+)+")


def is_one_label(folded: str, counts: Collection[int]) -> bool:
    """Return whether spellings that differ only in case should be merged. `counts` has the rows of each spelling."""
    if len(counts) == 1:
        return True
    if is_genotype(folded):
        return False
    is_word = len(_letters(folded)) > 2 or folded in _SHORT_WORDS
    return is_word or max(counts) > (1 - TYPO_SHARE) * sum(counts)


def is_genotype(text: str) -> bool:
    """Return whether text looks like a genotype such as Aa, A/a or AaBb, in which letter case carries meaning."""
    return _ALLELES.fullmatch(_letters(text.casefold())) is not None


def unclear_pair(labels: Sequence[str]) -> tuple[str, str] | None:
    """Return two labels that differ only in letter case and may mean the same, such as M and m beside F, or None.

    Genotypes are not reported, nor are the labels of a column that has only two, such as A and a.
    """
    first: dict[str, str] = {}
    for text in labels if len(labels) > 2 else ():
        other = first.setdefault(text.casefold(), text)
        if other != text and not is_genotype(text):
            return other, text
    return None


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text))
