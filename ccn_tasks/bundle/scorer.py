"""A bundle, loaded for scoring. This module does not import torch, and runs only ONNX operators from a bundle."""

import json
import warnings
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from ccn_tasks import storage
from ccn_tasks.answers import Answers, as_rows
from ccn_tasks.arrays import NUMPY
from ccn_tasks.bundle import policy_file, runtime
from ccn_tasks.bundle.manifest import (
    COMPLIERS,
    DOSE,
    ENSEMBLE,
    MODEL,
    SUITE,
    SUPPORTED_BY_ARM,
    complier_name,
    damaged,
    input_name,
    law_names,
    read_checked,
    read_file,
    read_manifest,
    sha256,
)
from ccn_tasks.data.cells.values import Spelling
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.data.study.encodings.encoding import Encoder, count_rows
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.engines.batch import Expectations, PlainEngine
from ccn_tasks.decision.engines.certainty import margin_from
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.decision.expressions.scope import Vocabulary
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.policy import Policy, check_names, labels_unseen
from ccn_tasks.decision.request import Request
from ccn_tasks.decision.scores import Scoring
from ccn_tasks.errors import InputError, SetupError, listing, quote
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.predictor import Cells, Members, Predictor, make_law
from ccn_tasks.outcome.support import Support
from ccn_tasks.signatures import spelt_out
from ccn_tasks.storage import Location

if TYPE_CHECKING:
    from ccn_tasks.evaluation.report.page import Evaluation

COMPILE_FROM = 2000  # rows; below this, compiling a utility costs more time than it saves
FINEST_LEVEL = 1e-4  # a quantile level closer than this to 0 or 1 needs double precision, so it is not compiled


class Bundle(Answers, Predictor):
    """An exported model, as `load` returns it, with the same `predict`, `effect`, `decide` and `plot` as a fitted one.

    `manifest`, `suite` and `policy` hold the contents of the bundle's three JSON files.
    """

    def __init__(
        self,
        manifest: dict[str, Any],
        graphs: dict[str, bytes],
        suite: bytes,
        location: Location = "",
        policy: bytes | None = None,
    ) -> None:
        self.location = location
        self._last_scoring: tuple[Any, Scoring | None] = None, None
        self._policy_file = policy
        self.tells_support_by_arm = manifest["format_version"] > 3
        self.manifest = manifest
        self.graph = graphs[MODEL]
        self._compliers = graphs.get(COMPLIERS)
        self.suite = json.loads(suite)
        if members := manifest.get("ensemble"):
            self.teacher = Bundle(manifest | {"members": members, "ensemble": None}, {MODEL: graphs[ENSEMBLE]}, suite)
        self.encoder = Encoder.from_json(manifest["columns"], manifest.get("period"))
        self.support = Support.from_json(manifest["outcome"])
        self._further = [Support.from_json(each) for each in manifest.get("further_outcomes", ())]
        self.copula = np.array(manifest["copula"]) if self._further else None
        self.arms = Arms.from_json(manifest["arms"])
        self.members = Members(**manifest["members"])
        self.study = manifest["study"]
        # An unedited derived suite only repeats the graph's own checks, so it need not be enforced.
        self.edits = self.suite if sha256(suite) != manifest["derived_suite"] else None
        width = len(self.encoder.sources) + len(self.arms) * len(self.members.share)
        self.block = 4 if manifest["settings"]["architecture"] == "paper" else int(np.clip(2**19 // width, 1024, 8192))

    @cached_property
    def policy(self) -> Policy:
        """Return the stored policy. It is parsed on first use, so a faulty policy.json raises SetupError only then."""
        if self._policy_file is None:
            return Policy()
        try:
            return Policy.from_json(policy_file.parse(self._policy_file))
        except ValueError as error:
            where = quote(storage.join(self.location, policy_file.POLICY))
            raise SetupError(f"The policy {where} cannot be read: {str(error).rstrip('.')}.") from None

    @property
    def supports(self) -> list[Support]:
        """Return each outcome's `Support`, which describes the values that the outcome can take."""
        return [self.support, *self._further]

    def following(self, policy: Policy) -> "Bundle":
        """Return a copy of this bundle whose stored policy is wholly replaced by `policy`."""
        other = copy(self)
        other.policy = policy
        return other

    def laws(self, cells: Cells) -> tuple[list[Law], np.ndarray]:
        """Return each arm's predicted distribution, and an (arms, rows) mask of the rows supported under each arm."""
        inputs = runtime.feeds(self.encoder, cells)
        if self.arms.doses:
            rows = count_rows(cells)
            runs = [self._run(inputs | {DOSE: np.full(rows, float(dose))}) for dose in self.arms.values]
            by_arm = [self._margins(outputs, 0) for outputs in runs]
            supported = np.stack([outputs["supported"] for outputs in runs])
        else:
            outputs = self._run(inputs)
            by_arm = [self._margins(outputs, arm) for arm in range(len(self.arms))]
            supported = outputs.get(SUPPORTED_BY_ARM, np.tile(outputs["supported"], (len(by_arm), 1)))
        return self.joined(list(zip(*by_arm, strict=True))), supported

    def laws_at(self, cells: Cells, dose: np.ndarray) -> list[Law]:
        """Return each outcome's predicted distribution at the given `dose` for each row. Only for a dose model."""
        return self._margins(self._run(runtime.feeds(self.encoder, cells) | {DOSE: dose}), 0)

    def _run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return runtime.run(self.graph, inputs, self.block)

    def _margins(self, outputs: dict[str, np.ndarray], arm: int) -> list[Law]:
        laws = []
        for outcome, support in enumerate(self.supports):
            mass, location, scale = (np.asarray(outputs.get(name, np.nan), float) for name in law_names(outcome, arm))
            laws.append(make_law(NUMPY, support, mass / mass.sum(1, keepdims=True), location, scale))
        return laws

    def complier_effects(self, cells: Cells, outcome: int) -> np.ndarray | None:
        """Return each row's effect on compliers for the outcome at this position, or None if the bundle has none."""
        if self._compliers is None:
            return None
        return runtime.run(self._compliers, runtime.feeds(self.encoder, cells), self.block).get(complier_name(outcome))

    @property
    def _predictor(self) -> Predictor:
        return self

    def frame(self, data: Any) -> pd.DataFrame:
        """Return the data as a DataFrame. A dict or a Series is read as one person's row."""
        return super().frame(as_rows(data))

    def scoring(self, request: Request, rows: int) -> Scoring:
        """Return the `Scoring` for a request. It enforces an edited suite, and compiles utilities for many `rows`."""
        plain = self._plain_scoring(request)
        coarse = all(FINEST_LEVEL <= level <= 1 - FINEST_LEVEL for level in request.quantiles)
        if plain.goal.compilable and coarse and rows >= COMPILE_FROM:
            return replace(plain, engine=CompiledEngine.of(self.under(plain.goal.arms), plain.goal, request))
        return plain

    def _plain_scoring(self, request: Request) -> Scoring:
        """Return an uncompiled `Scoring`. The last is cached, as parsing is slow and a service repeats its request."""
        asked, plain = self._last_scoring
        if plain is None or asked != (repr(request), self.policy) or not plain.goal.compilable:
            plain = replace(super().scoring(request, 0), suite=self.edits)
            self._last_scoring = (repr(request), self.policy), plain
        return plain

    def compile(
        self,
        path: Location,
        utility: Any = None,
        *,
        eligible: Any = None,
        rule: Any = None,
        cost: Any = None,
        reference: Any = None,
        cutoff: float | None = None,
        doses: Any = None,
        after: int | None = None,
        **unknown: Any,
    ) -> None:
        """Write one ONNX graph from raw columns to the decision, with no wider file permissions than the bundle.

        The arguments are those of `decide`, and docs/bundle.md lists the graph's inputs and outputs.

        >>> import onnxruntime
        >>> load(folder).compile("decision.onnx", {"E-Mail": "y - 0.1"})
        >>> [output.name for output in onnxruntime.InferenceSession("decision.onnx").get_outputs()][:3]
        ['decision', 'arm', 'gain']
        """
        from ccn_tasks.bundle.compiling import DecisionGraph

        if uncompiled := [name for name in unknown if name in Request.__dataclass_fields__]:
            raise InputError(f"A compiled graph cannot take {listing(uncompiled)}. Use decide, or ccn score.")
        check_names(unknown, ["utility", "eligible", "rule", "cost", "reference", "cutoff", "doses", "after"], "option")
        storage.check_output(path, ".onnx")
        known = Vocabulary.of_model(self)
        request = Request(
            utility, cost=cost, eligible=eligible, rule=rule, reference=reference, cutoff=cutoff, doses=doses
        )
        goal = request.goal(known, self.policy)
        goal.refuse_budget("a graph")
        for note in labels_unseen(goal, known):
            warnings.warn(note, stacklevel=2)
        if not goal.compilable:
            raise InputError("Only an expression can be compiled into a graph, but this utility is a Python function.")
        graph = DecisionGraph(self.under(goal.arms).after(after), self.graph, goal).model()
        runtime.session(graph)
        with storage.atomic_file(path, source=self.location or None) as scratch:
            scratch.write_bytes(graph)

    @spelt_out(Policy, Roles)
    def evaluate(
        self,
        table: Any,
        utility: Any = None,
        *,
        rule: Any = None,
        subgroups: Sequence[str] = (),
        title: str | None = None,
        label: Any = (),
        **options: Any,
    ) -> "Evaluation":
        """Evaluate this bundle's policy on rows that it was not trained on, such as a holdout or next month's test.

        Nothing is trained. The table's columns have the roles that they had in training, unless a role is given here,
        such as `design="randomised"`. The other arguments and the result are those of `FCCN.evaluate`, and each part
        of a policy that is given replaces the bundle's own.
        """
        table = self.frame(table)
        policy = Policy(
            utility, **{each.name: options.pop(each.name) for each in fields(Policy) if each.name in options}
        )
        check_names(options, [each.name for each in fields(Roles)], "role or option")
        return self.evaluation(table, Spelling.of(table), policy, options, rule, subgroups, title, label)

    def evaluation(
        self,
        table: pd.DataFrame,
        spelling: Spelling,
        given: Policy,
        roles: dict[str, Any],
        rule: Any,
        subgroups: Sequence[str],
        *words: Any,
    ) -> "Evaluation":
        """Do what `evaluate` does, for a table already read from a file. `words` are the report's title and labels."""
        from ccn_tasks.evaluation.assembling import evaluate_new_rows
        from ccn_tasks.evaluation.new_rows import new_sample
        from ccn_tasks.evaluation.report.names import naming

        policy = self.policy.overridden_by(given)
        sample = new_sample(self, table, spelling, policy.columns(rule), **roles)
        if sample.rows_hash() == self.study.get("rows_hash"):
            raise InputError(
                "These are the rows that the bundle was trained on, so its value on them would be too high. Give new "
                "rows, or evaluate the table without a bundle, which cross-fits it."
            )
        goal = policy.for_training(sample, rule).goal
        given.check_cost(goal)
        if goal.arms.doses:
            self.arms.at_doses(goal.arms.values)  # which refuses a dose beyond those of training
        return evaluate_new_rows(self, sample, goal, subgroups).with_study(naming(sample, *words))

    @spelt_out(Request)
    def to_mlflow(self, path: Location, utility: Any = None, **options: Any) -> None:
        """Write an MLflow model whose `predict` is `decide`, with these arguments of `decide` fixed in it.

        `path` is a local folder. This needs the `mlflow` extra, and docs/mlflow.md shows how to serve the model.
        """
        from ccn_tasks.bundle import mlflow_model

        mlflow_model.save(self, path, Request.of(utility, options))


@dataclass(frozen=True)
class CompiledEngine:
    """An `Engine` that computes expected utilities in onnxruntime, and uses `PlainEngine` for what has no graph."""

    bundle: Bundle
    goal: Goal
    programs: dict[str, runtime.Program]

    @classmethod
    def of(cls, bundle: Bundle, goal: Goal, request: Request) -> "CompiledEngine":
        """Compile the graphs that this request needs, and return an engine that runs them."""
        from ccn_tasks.bundle.compiling import EngineGraphs

        def graphs(model: Bundle) -> EngineGraphs:
            return EngineGraphs(model, model.graph, goal, model.block)

        programs = {"expectations": graphs(bundle).expectations(list(request.levels.values()))}
        if request.reasons:
            programs["utilities"] = graphs(bundle).utilities()
        if request.interval and bundle.ensemble.members.folds > 1:
            programs["disagreement"] = graphs(cast(Bundle, bundle.ensemble)).disagreement()
        if request.interval and (benefit := graphs(bundle).benefit()):
            programs["benefit"] = benefit
        return cls(bundle, goal, programs)

    def __call__(self, cells: Cells, columns: Columns) -> Expectations:
        outputs = self._run("expectations", cells, columns)
        shape = outputs["/utilities"].shape
        return Expectations(
            outputs["/utilities"],
            outputs.get("/costs", self.goal.unit_costs(shape[1])),
            outputs.get("/open", np.ones(shape, bool)),
            outputs["/means"].reshape(len(self.bundle.supports), *shape),
            outputs["/quantiles"].reshape(-1, *shape) if "/quantiles" in outputs else np.empty((0, *shape)),
            outputs["/supported/by_arm"],
        )

    def utilities(self, cells: Cells, columns: Columns) -> np.ndarray:
        return self._run("utilities", cells, columns)["/utilities"]

    def margin(self, cells: Cells, columns: Columns, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if "disagreement" not in self.programs:
            return PlainEngine(self.bundle, self.goal).margin(cells, columns, first, second)
        outputs = self._run("disagreement", cells, columns)
        members = self.bundle.ensemble.members
        every = outputs["/members"].reshape(len(self.goal.arms), len(members.share), -1)
        return margin_from(every, outputs["/variances"], members, first, second)

    def benefit(self, cells: Cells, columns: Columns, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        if "benefit" not in self.programs:
            return PlainEngine(self.bundle, self.goal).benefit(cells, columns, first, second)
        arms = len(self.goal.arms)
        bounds = self._run("benefit", cells, columns)["/bounds"].reshape(arms, arms, 2, -1)
        low, high = bounds[first, second, :, np.arange(len(first))].T
        return np.stack([np.minimum(low, high), high])

    def _run(self, program: str, cells: Cells, columns: Columns) -> dict[str, np.ndarray]:
        inputs = {input_name(name): values for name, values in cells.items()}
        inputs |= {f"/input/{at}": columns[each] for at, each in enumerate(self.goal.inputs)}
        graph, block = self.programs[program]
        return runtime.run(graph, inputs, block)


def load(bundle: Location) -> Bundle:
    """Return the `Bundle` in a folder, or raise SetupError if it is damaged. For a store, use `ccn_tasks.load`."""
    manifest = read_manifest(bundle)
    try:
        graphs = {name: read_checked(bundle, manifest, name) for name in manifest["files"]}
        return Bundle(manifest, graphs, storage.read_bytes(storage.join(bundle, SUITE)), bundle, _stored_policy(bundle))
    except FileNotFoundError:
        raise damaged(bundle, f"{SUITE} is missing") from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise damaged(bundle, f"{SUITE} is not JSON ({error})") from None
    except (KeyError, TypeError) as error:
        raise damaged(bundle, f"its manifest lacks or misstates {error}") from None


def _stored_policy(bundle: Location) -> bytes | None:
    try:
        return read_file(bundle, policy_file.POLICY)
    except FileNotFoundError:
        return None
