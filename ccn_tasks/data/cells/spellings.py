"""Whether labels that differ only in letter case are one label, like north and North, or several, like Aa and aa."""

import re
from enum import Enum, auto

SLIP = 0.05  # a spelling rarer than this among a label's rows is taken for a slip
_WORDS = ("no", "on", "ok")
_ALLELES = re.compile(r"(?:(.)\1+)+")


class Verdict(Enum):
    SAME = auto()
    DIFFERENT = auto()
    UNCLEAR = auto()


def judge_cases(groups: dict[str, dict[str, int]]) -> dict[str, Verdict]:
    """`groups` counts the rows of each spelling of each key. Every key that has several spellings gets a verdict."""
    several = {name: group for name, group in groups.items() if len(group) > 1}
    if any(_is_code(name, list(group)) for name, group in several.items()):
        return {
            name: Verdict.SAME if _is_word(name, list(group)) else Verdict.DIFFERENT for name, group in several.items()
        }
    verdicts = {}
    for name, group in several.items():
        if _is_word(name, list(group)) or max(group.values()) > (1 - SLIP) * sum(group.values()):
            verdicts[name] = Verdict.SAME
        else:  # A and a, when there is nothing else, can only be two labels
            verdicts[name] = Verdict.UNCLEAR if len(groups) > 1 else Verdict.DIFFERENT
    return verdicts


def is_genotype(name: str) -> bool:
    """Whether each letter comes twice or more, whatever its case."""
    return _ALLELES.fullmatch(_letters(name.casefold())) is not None


def _is_word(name: str, spellings: list[str]) -> bool:
    """Short codes may differ in case alone. So may longer ones, whose capitals fall in several odd places."""
    if name in _WORDS:
        return True
    odd = [text for text in spellings if re.search(r"[a-z][A-Z]", text)]
    return len(_letters(name)) > 2 and len(odd) < 2 and not _is_code(name, spellings)


def _is_code(name: str, spellings: list[str]) -> bool:
    """Whether case plainly carries meaning, as it does in the genotypes AA, Aa and aa."""
    mixed = any(text not in (text.lower(), text.upper()) for text in spellings)
    return mixed and is_genotype(name)


def _letters(name: str) -> str:
    return "".join(filter(str.isalpha, name))
