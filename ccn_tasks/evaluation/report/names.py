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
    """The user's title and labels, checked, as `Evaluation.with_study` takes them. They replace a file's own labels.

    `label` maps columns and arms to their text, or lists `NAME: TEXT`. The name "row" is for what one row
    is, such as "store" or "county/counties". `also` has columns that the sample lacks.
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
    """A note to give before the work starts, if the report will lack its effects for want of a reference arm."""
    if sample.arms.reference is not None:
        return []
    return [
        f"None of {listing(sample.arms.names)} is plainly the reference arm, so the evaluation will have no effects or "
        "subgroups. For those, stop now and name it with --reference, or reference in Python or a study file."
    ]


def _readings(label: GivenLabels) -> list[list[tuple[str, str]]]:
    """Each label's name and text. Either may hold a colon, so each way to cut it is listed, the longest name first."""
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
    """The words for what is in the `study` of metrics.json."""

    study: Metrics

    @property
    def title(self) -> str:
        """The report's."""
        return self.study.get("title") or f"The effect of {self.treatment} on {self.column(self.study['outcome'])}"

    @property
    def treatment(self) -> str:
        """The treatment's label, or else its name."""
        return self.column(self.study["treatment"])

    @property
    def outcome(self) -> str:
        """The outcome's label, or else its name. In a roll-out, the outcome is its change."""
        return "change in " * ("roll_out" in self.study) + self.column(self.study["outcome"])

    @property
    def person(self) -> str:
        """What one row is called."""
        return str(self.study["row"].partition("/")[0])

    @property
    def people(self) -> str:
        """What several rows are called."""
        return self.study["row"].partition("/")[2] or {"person": "people"}.get(self.person, f"{self.person}s")

    @property
    def one_by_one(self) -> str:
        """How our policy chooses, such as "person by person"."""
        return f"{self.person} by {self.person}"

    @property
    def averaged(self) -> str:
        """The outcome that means are of. A time to an event is cut off at the horizon."""
        if not (follow_up := self.study.get("follow_up")):
            return self.outcome
        cause = "" if self.study["cause"] is None else f" free of the cause {quote(self.study['cause'])},"
        return f"{self.outcome}{cause} up to {follow_up['horizon']:,.15g}"

    def mean_of(self, outcome: str) -> str:
        """`averaged`, for any of several outcomes."""
        return self.averaged if outcome == self.study["outcome"] else self.column(outcome)

    @property
    def utilities(self) -> set[str]:
        """The distinct utilities, without spaces."""
        return {utility.replace(" ", "") for utility in self.study["utility"].values()}

    @property
    def utility(self) -> str:
        """What a policy's value is measured in."""
        return self.averaged if self.utilities == {"y"} else "utility"

    @property
    def gain(self) -> str:
        """What a rise in a policy's value is."""
        return f"fall in {self.averaged}" if self.utilities == {"-y"} else f"gain in {self.utility}"

    @property
    def budget(self) -> str | None:
        """What limits the spending, if anything does."""
        if self.study["budget"] is not None:
            return f"the budget of {amount(self.study['budget'])}"
        return f"what the cutoff of {amount(self.study['cutoff'])} spends" if self.study.get("cutoff") else None

    def column(self, words: str) -> str:
        """A column's name, or a phrase that starts with one, with the label in place of the name."""
        labels = self.study.get("labels", {})
        starts = [name for name in (*labels, *self.study["covariates"]) if f"{words} ".startswith(f"{name} ")]
        name = max(starts, key=len, default="")
        return labels.get(name, name) + words.removeprefix(name)

    def conditions(self, rule: Metrics) -> str:
        """Those of a tree's leaf."""
        return " and ".join(map(self.column, rule["if"]))

    def arm(self, name: str) -> str:
        """An arm in a table or a picture. One such as 1 or True says nothing without its column."""
        if name in self.study.get("arm_labels", {}):
            return self.study["arm_labels"][name]
        return f"{self.treatment} = {name}" if _is_bare(name) else name

    def quoted(self, name: str) -> str:
        """An arm in a sentence."""
        if name in self.study.get("arm_labels", {}) or not _is_bare(name):
            return f'"{self.arm(name)}"'
        return f"{self.treatment} {name if self.study.get('dose') else quote(name)}"

    def everyone(self, arm: str) -> str:
        """Who gets what under a treat-all policy, to follow "give"."""
        eligible = "eligible " * (self.study["open_to"][arm] < 1)
        whom = f"everyone {eligible}" if self.person == "person" else f"every {eligible}{self.person} "
        return whom + self.quoted(arm)

    def shares(self, assigned: Mapping[str, float]) -> str:
        """Who gets what under any policy, to follow "give". The reference arm comes last, but doses keep order."""
        given = [arm for arm, share in assigned.items() if share > 0]
        if self.study.get("dose") and not self.study.get("arm_labels"):
            return f"{self.treatment} " + joined([f"{dose} (to {rough_percent(assigned[dose])})" for dose in given])
        given.sort(key=lambda arm: (arm == self.study["reference"], -assigned[arm]))
        return joined([f"{self.quoted(arm)} to {rough_percent(assigned[arm])}" for arm in given])

    def policy(self, kind: str, name: str | None = None) -> str:
        """A policy in a table or a picture. The kinds are those of the recommendation, and current practice."""
        if kind == "treat_all":
            return f"Give {self.everyone(str(name))}"
        fixed = {"policy": f"Choose {self.one_by_one}", "at_random": "Spend at random", "practice": "Current practice"}
        return fixed.get(kind, f"The rule {quote(name)}")

    def baseline(self, against: str | None) -> str:
        """What the recommendation's gains are over."""
        return "current practice" if against is None else f"giving {self.everyone(against)}"


def joined(words: Sequence[str]) -> str:
    """A list in a sentence: a, b and c."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _is_bare(arm: str) -> bool:
    return arm.casefold() in ("true", "false", "yes", "no") or not any(letter.isalpha() for letter in arm)
