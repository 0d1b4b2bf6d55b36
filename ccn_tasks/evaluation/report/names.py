"""What the report calls the columns, the arms and the policies."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.errors import InputError, listing, quote, suggestion
from ccn_tasks.evaluation.report.numbers import amount, rough_percent

Metrics = dict[str, Any]
GivenLabels = str | Sequence[str] | Mapping[Any, str]


def naming(sample: Sample, title: str | None = None, label: GivenLabels = (), also: Iterable[str] = ()) -> Metrics:
    """Check the user's title and labels for the report, and return them as `Evaluation.with_study` takes them.

    `label` maps columns and arms to their text, or lists `NAME: TEXT`. It overrides a file's own labels. The name "row"
    is for what one row is, such as "store" or "county/counties". `also` names columns that the sample lacks.
    """
    names = [*sample.covariates, *sample.personal, *sample.roles.named, *sample.roles.ignore, *also]
    names += sample.notes.get("unused", ())
    header = Header(dict.fromkeys(names))
    columns = dict(sample.notes.get("labels", {}))
    arms = {}
    row = {}
    for readings in _readings(label):
        for name, text in readings:
            if column := header.get(name):
                columns[column] = text
            if (arm := sample.arms.get(name)) is not None:
                arms[sample.arms.names[arm]] = text
            if column or arm is not None:
                break
            if name == "row":
                row = {"row": text}
                break
        else:
            name = readings[-1][0]
            hint = suggestion(name, [*names, *sample.arms.names])
            raise InputError(f"A label is for an arm or a column of the study, but {quote(name)} is none.{hint}")
    return {"title": title, "labels": columns, "arm_labels": arms} | row


def unnamed_reference(sample: Sample) -> list[str]:
    """Return a list with one warning if the sample has no reference arm, so the report will lack effects, else []."""
    if sample.arms.reference is not None:
        return []
    return [
        f"None of {listing(sample.arms.names)} is plainly the reference arm, so the evaluation will have no effects or "
        "subgroups. For those, stop now and name it with --reference, or reference in Python or a study file."
    ]


def _readings(label: GivenLabels) -> list[list[tuple[str, str]]]:
    """Return every way to split each label at a colon into (name, text), with the longest name first."""
    every = []
    if isinstance(label, Mapping):
        entries = [(f"{name}: {text or ''}", [len(str(name))]) for name, text in label.items()]
    else:
        texts = [label] if isinstance(label, str) else map(str, label or ())
        entries = [(text, [at for at, letter in enumerate(text) if letter == ":"]) for text in texts]
    for entry, colons in entries:
        readings = [(entry[:at].strip(), entry[at + 1 :].strip()) for at in reversed(colons)]
        if not (readings := [(name, text) for name, text in readings if name and text]):
            raise InputError(f'A label is written "NAME: TEXT", but this one is {quote(entry)}.')
        every.append(readings)
    return every


@dataclass(frozen=True)
class Names:
    """The report's words for a study's columns, arms and policies, from the `study` entry of metrics.json."""

    study: Metrics

    @property
    def title(self) -> str:
        """Return the report's title: the user's, or else "The effect of <treatment> on <outcome>"."""
        return self.study.get("title") or f"The effect of {self.treatment} on {self.column(self.study['outcome'])}"

    @property
    def treatment(self) -> str:
        """Return the treatment's label, or else its column name."""
        return self.column(self.study["treatment"])

    @property
    def outcome(self) -> str:
        """Return the outcome's label, or else its column name, after "change in" for a roll-out."""
        return "change in " * ("roll_out" in self.study) + self.column(self.study["outcome"])

    @property
    def person(self) -> str:
        """Return the singular noun for one row, such as "person" or "store"."""
        return str(self.study["row"].partition("/")[0])

    @property
    def people(self) -> str:
        """Return the plural noun for rows, such as "people" or "stores"."""
        return self.study["row"].partition("/")[2] or {"person": "people"}.get(self.person, f"{self.person}s")

    @property
    def one_by_one(self) -> str:
        """Return the phrase for choosing an arm for each row, such as "person by person"."""
        return f"{self.person} by {self.person}"

    @property
    def averaged(self) -> str:
        """Return the name of what is averaged: the outcome, with "up to <horizon>" for a time to an event."""
        if not (follow_up := self.study.get("follow_up")):
            return self.outcome
        cause = "" if self.study["cause"] is None else f" free of the cause {quote(self.study['cause'])},"
        return f"{self.outcome}{cause} up to {follow_up['horizon']:,.15g}"

    def mean_of(self, outcome: str) -> str:
        """Return the name of what is averaged for this outcome: `averaged` for the first, or else its label."""
        return self.averaged if outcome == self.study["outcome"] else self.column(outcome)

    @property
    def utilities(self) -> set[str]:
        """Return the arms' distinct utility expressions, with their spaces removed."""
        return {utility.replace(" ", "") for utility in self.study["utility"].values()}

    @property
    def utility(self) -> str:
        """Return the name of what a policy's value measures: the outcome if the utility is y, or else "utility"."""
        return self.averaged if self.utilities == {"y"} else "utility"

    @property
    def gain(self) -> str:
        """Return the phrase for an improvement, such as "gain in utility", or "fall in <outcome>" for utility -y."""
        return f"fall in {self.averaged}" if self.utilities == {"-y"} else f"gain in {self.utility}"

    @property
    def budget(self) -> str | None:
        """Return a phrase for the limit on spending, such as "the budget of 500", or None if there is no limit."""
        if self.study["budget"] is not None:
            waiting = " (as if every unit were still waiting)" if "roll_out" in self.study else ""
            return f"the budget of {amount(self.study['budget'])}{waiting}"
        return f"what the cutoff of {amount(self.study['cutoff'])} spends" if self.study.get("cutoff") else None

    def column(self, words: str) -> str:
        """Return a column's name, or a phrase that starts with one, with the column's label in place of its name."""
        labels = self.study.get("labels", {})
        starts = [name for name in (*labels, *self.study["covariates"]) if f"{words} ".startswith(f"{name} ")]
        name = max(starts, key=len, default="")
        return labels.get(name, name) + words.removeprefix(name)

    def conditions(self, rule: Metrics) -> str:
        """Return the conditions of a tree's leaf as one phrase, joined by "and", with the columns' labels."""
        return " and ".join(map(self.column, rule["if"]))

    def arm(self, name: str) -> str:
        """Return an arm's text for a table or figure: its label or name, or "<treatment> = 1" for a bare value."""
        if name in self.study.get("arm_labels", {}):
            return self.study["arm_labels"][name]
        return f"{self.treatment} = {name}" if _is_bare(name) else name

    def quoted(self, name: str) -> str:
        """Return an arm's text for a sentence: its quoted label or name, after the treatment's for a bare value."""
        if name in self.study.get("arm_labels", {}) or not _is_bare(name):
            return f'"{self.arm(name)}"'
        return f"{self.treatment} {name if self.study.get('dose') else quote(name)}"

    def everyone(self, arm: str) -> str:
        """Return the phrase that follows "give" for a treat-all policy, such as 'everyone eligible "drug"'."""
        eligible = "eligible " * (self.study["open_to"][arm] < 1)
        whom = f"everyone {eligible}" if self.person == "person" else f"every {eligible}{self.person} "
        return whom + self.quoted(arm)

    def shares(self, assigned: Mapping[str, float]) -> str:
        """Return the phrase that follows "give" for a policy's shares, such as '"drug" to 60% and "none" to 40%'.

        The reference arm comes last, but doses keep their order.
        """
        given = [arm for arm, share in assigned.items() if share > 0]
        if self.study.get("dose") and not self.study.get("arm_labels"):
            return f"{self.treatment} " + joined([f"{dose} (to {rough_percent(assigned[dose])})" for dose in given])
        given.sort(key=lambda arm: (arm == self.study["reference"], -assigned[arm]))
        return joined([f"{self.quoted(arm)} to {rough_percent(assigned[arm])}" for arm in given])

    def policy(self, kind: str, name: str | None = None) -> str:
        """Return a policy's display name. `kind` is "policy", "treat_all", "at_random", "rule" or "practice"."""
        if kind == "treat_all":
            return f"Give {self.everyone(str(name))}"
        fixed = {"policy": f"Choose {self.one_by_one}", "at_random": "Spend at random", "practice": "Current practice"}
        return fixed.get(kind, f"The rule {quote(name)}")

    def baseline(self, against: str | None) -> str:
        """Return the phrase for what gains are measured against: giving everyone `against`, or current practice."""
        return "current practice" if against is None else f"giving {self.everyone(against)}"


def joined(words: Sequence[str]) -> str:
    """Join words into a list for a sentence, such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _is_bare(arm: str) -> bool:
    return arm.casefold() in ("true", "false", "yes", "no") or not any(letter.isalpha() for letter in arm)
