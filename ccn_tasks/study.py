"""The study file: a table, the roles of its columns, utilities and settings."""

import hashlib
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    create_model,
)

from ccn_tasks import storage
from ccn_tasks.data.files.options import Reading
from ccn_tasks.data.files.sql.locations import check_address, starting_at, to_read, to_write
from ccn_tasks.data.study.roles import Roles, Trait
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.data.validation.rules import Suite, rules
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.policy import Policy
from ccn_tasks.decision.request import MOST_REASONS, Request
from ccn_tasks.designs.from_table import read_sample
from ccn_tasks.errors import SetupError, private, quote, suggestion
from ccn_tasks.options import Option, options_of
from ccn_tasks.settings import Settings
from ccn_tasks.storage import Location

_one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Names = Annotated[list[str], _one_or_many]
ByArm = str | dict[str, str] | list[str] | None
DURATION = r"([1-9]\d*) ?([smhd])"  # such as 30s, 5m, 2h or 1d
Section = TypeVar("Section", bound=BaseModel)
# The keys that hold a location. Where that may be a database, a companion key has the query or the table's name.
_STUDY_LOCATIONS = {"table": "query", "cohort": "cohort_query", "expectations": None}
_OPERATIONS_LOCATIONS = {
    "store": None,
    "inbox": "inbox_query",
    "scores": "into",
    "outcomes": "outcomes_query",
    "tracking_uri": None,
}


def _duration(text: str) -> str:
    if not re.fullmatch(DURATION, text):
        raise ValueError("it must be a duration such as 30s, 5m, 2h or 1d")
    return text


class Operations(BaseModel):
    """The `operations` section of a study file: the locations and schedules for unattended retraining and scoring."""

    model_config = ConfigDict(extra="forbid")
    store: str = "store"
    inbox: str = "inbox"
    inbox_query: str | None = None
    scores: str = "scores"
    into: str | None = None
    outcomes: str | None = None
    outcomes_query: str | None = None
    format: Annotated[str, Field(pattern="^(csv|parquet)$")] = "csv"
    retrain_every: str = "0 2 * * *"
    score_every: str = "*/5 * * * *"
    retrain_timeout: Annotated[str, AfterValidator(_duration)] = "12h"
    score_timeout: Annotated[str, AfterValidator(_duration)] = "2h"
    settle_seconds: Annotated[float, Field(ge=0)] = 60
    explore: Annotated[float, Field(ge=0, le=1)] = 0
    tracking_uri: str | None = None
    registered_model: Annotated[str, Field(pattern=r"^[\w .-]+$")] | None = None


def _role_key(role: Option) -> tuple[Any, Any]:
    """Return the pydantic type and default of the study file's key for this role."""
    if role.name in Roles.having(Trait.BY_ARM):
        return Names | dict[str, str], []
    if role.required:
        return role.kind | Annotated[list[str], Field(min_length=1)] if role.repeated else role.kind, ...
    if role.repeated:
        return Names, []
    return role.kind | None if role.default is None else role.kind, role.default


_ROLE_KEYS: dict[str, Any] = {role.name: _role_key(role) for role in options_of(Roles)}

if TYPE_CHECKING:  # a type checker cannot follow a class that is built at run time

    class _TableAndRoles(BaseModel, Roles):  # type: ignore[misc]
        table: str

else:
    _TableAndRoles = create_model("_TableAndRoles", table=(str, ...), **_ROLE_KEYS)


class Study(_TableAndRoles):  # type: ignore[misc]
    """The content of a study file: a `table`, a key for each field of `Roles`, and the keys below.

    `read_study` makes one from a file, and there a database's URL becomes a `Query` or a `Table`. docs/studies.md
    explains each key.
    """

    model_config = ConfigDict(extra="forbid")
    query: str | None = None
    utility: ByArm = None
    cost: ByArm = None
    budget: float | None = None
    cutoff: float | None = None
    eligible: ByArm | dict[str, Names] = None
    doses: str | list[float] | None = None
    rule: ByArm = None
    reasons: Annotated[int, Field(ge=0, le=MOST_REASONS)] = 0
    after: Annotated[int, Field(ge=0)] | None = None
    quantiles: Annotated[list[float], _one_or_many] = Field([])
    subgroups: Names = Field([])
    title: str | None = None
    label: Names | dict[str, str] = Field([])
    repetitions: Annotated[int, Field(ge=1, le=1000)] = 5
    cohort: str | None = None
    cohort_query: str | None = None
    expectations: str | None = None
    dask: str | None = None
    reading: Reading = Reading()
    settings: Settings = Settings()
    operations: Operations = Operations()
    _file: str | None = PrivateAttr(None)
    _file_hash: str | None = PrivateAttr(None)

    @property
    def file(self) -> str | None:
        """Where the study was read from."""
        return self._file

    @property
    def file_hash(self) -> str | None:
        """The SHA-256 of the study file's content when it was read."""
        return self._file_hash

    @property
    def roles(self) -> Roles:
        """The roles of the table's columns."""
        given = {role: getattr(self, role) for role in _ROLE_KEYS if getattr(self, role) != []}
        for role in Roles.having(Trait.BY_ARM):
            if isinstance(given.get(role), dict):
                given[role] = [f"{arm}:{column}" for arm, column in given[role].items()]
        return Roles(**given)

    @property
    def policy(self) -> Policy:
        """The utility, costs, eligibility, doses, and budget or cutoff."""
        return Policy.of(self)

    @property
    def request(self) -> Request:
        """The options for scoring cohorts: quantiles, reasons and `after`. `rule` serves only the evaluation."""
        return Request(quantiles=self.quantiles, reasons=self.reasons, after=self.after)

    @property
    def personal(self) -> dict[str, tuple[str, ...]]:
        """A dict from each column in the study's expressions to the category labels that they compare it with."""
        return self.policy.columns(self.rule)

    def goal(self, sample: Sample) -> Goal:
        """Return the `Goal` for this sample: the utilities, costs and rules whose value an evaluation estimates."""
        return self.policy.for_training(sample, self.rule).goal

    def sample(self) -> Sample:
        """Read the study's table, check it against the roles, and return it as a `Sample` with typed columns."""
        return read_sample(self.table, self.roles, self.reading, self.personal)

    def suite(self) -> Suite | None:
        """Read and check the user's own Great Expectations suite for cohorts, or return None if there is none."""
        if self.expectations is None:
            return None
        try:
            suite = storage.read_json(self.expectations)
        except ValueError as error:
            raise SetupError(f"The suite {quote(self.expectations)} must be JSON, but it is not: {error}") from None
        rules(suite)
        return suite


class _TextLoader(yaml.BaseLoader):
    """A YAML loader that leaves values as text, so that an arm `no` or a column `007` is not converted."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict:
        names = [name.value for name, _ in node.value]
        for at, (name, _) in enumerate(node.value):
            if name.value in names[:at]:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {quote(name.value)} is repeated", problem_mark=name.start_mark
                )
        node.value = [(k, v) for k, v in node.value if getattr(v, "style", "") or v.value not in ("", "~", "null")]
        return super().construct_mapping(node, deep)


def read_study(location: Location) -> Study:
    """Read and check a study file. Relative paths in it are resolved against the file's own folder."""
    try:
        text = storage.read_bytes(location)
        study = Study.model_validate(yaml.load(text, _TextLoader))
    except (FileNotFoundError, IsADirectoryError):
        raise SetupError(
            f'The source must be "ihdp", "edu" or a study file, but {quote(location)} is not a file.'
        ) from None
    except yaml.YAMLError as error:
        # The file may be a table, given by mistake, and the parser's words quote it.
        mark = getattr(error, "problem_mark", None)
        why = private(getattr(error, "problem", None) or getattr(error, "reason", error))
        where = f" on line {mark.line + 1}" if mark else ""
        raise SetupError(f"The study file {quote(location)} is not valid YAML: {why}{where}.") from None
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] == "missing")
        raise SetupError(f"In the study file {quote(location)}, {_explain(problems[0])}") from None
    study.policy.columns(study.rule)  # a mistake in an expression is reported at once
    study._file = str(location) if storage.is_url(location) else str(Path(location).absolute())
    study._file_hash = hashlib.sha256(text).hexdigest()

    operations = _located(study.operations, _OPERATIONS_LOCATIONS, study.table, location)
    return _located(study, _STUDY_LOCATIONS, study.table, location).model_copy(update={"operations": operations})


def _located(section: Section, keys: dict[str, str | None], table: str, file: Location) -> Section:
    """Return a copy of the section with each location made absolute, and paired with its query or table name.

    A location that is left out, but whose query or `into` is given, defaults to the study's `table`.
    """
    locations = {}
    for key, companion in keys.items():
        given = getattr(section, companion) if companion else None
        location = table if given and key not in section.model_fields_set else getattr(section, key)
        if location is None or (key, location) == ("tracking_uri", "databricks"):  # a name, and not a path
            continue
        check_address(location)
        locations[key] = _absolute(location, file)
        if companion:
            pair = to_write if companion == "into" else to_read
            locations[key] = pair(locations[key], given, quote(companion))
    return section.model_copy(update=locations)


def _absolute(location: str, file: Location) -> Location:
    """Resolve a relative location against the folder of the study `file`."""
    if storage.is_url(file):
        is_relative = not (storage.is_url(location) or Path(location).is_absolute())
        return storage.join(str(file).rpartition("/")[0], location) if is_relative else location
    folder = Path(file).absolute().parent
    return starting_at(location, folder) if storage.is_url(location) else str(folder / Path(location).expanduser())


def _explain(problem: Any) -> str:
    if not problem["loc"]:
        return "there must be keys such as table, treatment and outcome, but there are none."
    section = Study.model_fields.get(problem["loc"][0])
    name = ".".join(map(str, problem["loc"][: 2 if problem["loc"][0] in _keys_by_section() else 1]))
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        word = str(problem["loc"][-1])
        sections = _keys_by_section()
        if homes := [home for home, keys in sections.items() if word in keys]:
            return f"the key {quote(name)} belongs under {quote(homes[0])}."
        known = sections[problem["loc"][0]] if section else list(Study.model_fields)
        if hint := suggestion(word, known):
            return f"the key {quote(name)} is not known.{hint}"
        return f"the key {private(quote(name))} is not known. The keys are {', '.join(known)}."
    if problem["type"] == "missing":
        return f"the key {quote(name)} is missing."
    return f"{quote(name)} is wrong: {problem['msg'].removeprefix('Value error, ').rstrip('.')}."


def _keys_by_section() -> dict[str, list[str]]:
    sections: dict[str, Any] = {"reading": Reading, "settings": Settings, "operations": Operations}
    return {
        name: [f.name for f in fields(kind)] if is_dataclass(kind) else list(kind.model_fields)
        for name, kind in sections.items()
    }
