"""Compiling a goal (utilities, costs and eligibility tests) into ONNX graphs that extend the model's graph."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import onnx
import pandas as pd

from ccn_tasks.bundle import matching
from ccn_tasks.bundle.dose_copies import at_doses
from ccn_tasks.bundle.graph import Graph
from ccn_tasks.bundle.manifest import SUPPORTED_BY_ARM, input_name, law_names, output_name
from ccn_tasks.bundle.runtime import Program
from ccn_tasks.bundle.tensor import DOUBLE, INDEX, TEXT, Tensor
from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header, key
from ccn_tasks.data.study.encodings.encoding import AFTER
from ccn_tasks.decision.engines.benefit import leads
from ccn_tasks.decision.expressions.columns import levels_of, matches, na_is_label, spellings
from ccn_tasks.decision.expressions.criteria import Criterion
from ccn_tasks.decision.expressions.language import ANY_GAP, Label, evaluate
from ccn_tasks.decision.expressions.rounding import near_best
from ccn_tasks.decision.goal import Goal
from ccn_tasks.errors import InputError, quote
from ccn_tasks.outcome.predictor import Predictor, make_law

CACHED = 2**17  # values in a tensor that stay in the processor's cache
_TRUE = 0  # code of a label test that is true. False is -1, like any text that is not listed
_UNKNOWN = 1


class _Compiler:
    """Base class that adds a goal's utilities, costs and eligibility to a model's graph. Tables are (arms, rows)."""

    def __init__(self, model: Predictor, base: bytes, goal: Goal) -> None:
        stored = onnx.load_from_string(base)
        self.g = g = Graph(at_doses(stored, model.arms.values) if model.arms.doses else stored)
        self.prepare(model)
        self.goal = goal
        self.supports = model.supports
        self.share = model.members.share
        self.columns: dict[str | Label, Tensor] = {}
        arms = range(len(goal.arms))
        self.members = model.joined(
            [
                [make_law(g, support, *map(g.outputs.get, law_names(outcome, arm))) for arm in arms]
                for outcome, support in enumerate(self.supports)
            ]
        )
        self.means = [[g.outputs[output_name(f"mean_{arm}", at)] for arm in arms] for at in range(len(self.supports))]
        self.laws = [
            law.pooled(self.share).with_means(*(mean[None] for mean in means))
            for law, *means in zip(self.members, *self.means, strict=True)
        ]

    def prepare(self, model: Predictor) -> None:
        """Let a subclass change how the model's graph reads its inputs, before any node is added to it."""

    @property
    def supported(self) -> Tensor:
        outputs = self.g.outputs
        return outputs.get(SUPPORTED_BY_ARM) or self.g.stack([outputs["supported"]] * len(self.laws))

    def values(self, criteria: list[Criterion]) -> list[Tensor]:
        with np.errstate(all="ignore"):
            return [each.value(law, self.columns)[0] for each, law in zip(criteria, self.laws, strict=True)]

    @cached_property
    def open(self) -> Tensor:
        g = self.g
        by_arm = []
        for arm, law in enumerate(self.laws):
            passed = law.zeros + 1.0
            for test in self.goal.eligible.get(arm, []):
                with np.errstate(all="ignore"):
                    passed = passed * g.double(g.abs(test.value(law, self.columns)) > 0.0)
            by_arm.append(passed)
        return self.goal.opened(g, g.concatenate(by_arm) > 0.0)


class EngineGraphs(_Compiler):
    """Builds the graphs with which `CompiledEngine` scores large cohorts.

    Each graph takes the covariates as `Encoder.cells` encodes them, and the goal's inputs as `/input/<position>`.
    """

    def __init__(self, model: Predictor, base: bytes, goal: Goal, block: int) -> None:
        super().__init__(model, base, goal)
        self.block = block
        self.columns = {each: self.g.input(f"/input/{at}", DOUBLE) for at, each in enumerate(goal.inputs)}

    def prepare(self, model: Predictor) -> None:
        self.g.take_codes_as_given()  # handing onnxruntime strings is slow, and holds Python's lock

    def utilities(self) -> Program:
        """Return a program whose only output is each arm's expected utility."""
        return self._program({"/utilities": self.g.stack(self.values(self.goal.utilities))})

    def disagreement(self) -> Program:
        """Return a program for each ensemble member's expected utilities, and the variance of the realised utility."""
        g = self.g
        count = len(self.share)
        every = []
        variances = []
        for utility, members in zip(self.goal.utilities, self.members, strict=True):
            members = replace(members, coarse=True)
            with np.errstate(all="ignore"):
                variances.append(utility.variance(members, self.share, self.columns))
                if utility.statistics:
                    repeated = {name: g.concatenate([column] * count) for name, column in self.columns.items()}
                    every.append(utility.value(members.side_by_side(), repeated).reshape((count, -1)))
                else:
                    every.append(utility.value(members, self.columns))
        return self._program({"/members": self.g.concatenate(every), "/variances": self.g.concatenate(variances)})

    def benefit(self) -> Program | None:
        """Return a program for Makarov's (1981) bounds on the chance that one arm beats another, for each pair.

        Return None if some utility has no fast form of the bounds.
        """
        with np.errstate(all="ignore"):
            bounds = leads(self.laws, [utility.sure_tree for utility in self.goal.utilities], self.columns)
        return None if bounds is None else self._program({"/bounds": bounds})

    def expectations(self, levels: Sequence[float]) -> Program:
        """Return a program for utilities, means, support, costs, eligibility and outcome quantiles at `levels`."""
        g = self.g
        goal = self.goal
        outputs = {
            "/utilities": g.stack(self.values(goal.utilities)),
            "/means": g.stack([mean for by_arm in self.means for mean in by_arm]),
            "/supported/by_arm": self.supported,
        }
        if goal.costs:
            outputs["/costs"] = g.stack(self.values(goal.costs))
        if goal.eligible:
            outputs["/open"] = self.open
        if levels:
            outputs["/quantiles"] = g.concatenate([law.quantile(q + law.zeros) for q in levels for law in self.laws])
        return self._program(outputs)

    def _program(self, outputs: dict[str, Tensor]) -> Program:
        return Program(self.g.model(outputs), int(np.clip(CACHED // self.g.widest, 4, self.block)))


class DecisionGraph(_Compiler):
    """Builds a single ONNX graph that goes from raw columns to the decision. docs/bundle.md describes it."""

    def __init__(self, model: Predictor, base: bytes, goal: Goal) -> None:
        super().__init__(model, base, goal)
        self.outcomes = model.outcomes
        self.covariates = Header(model.encoder.names)
        self.levels = levels_of(model.encoder)
        for each in goal.inputs:
            self.columns[each] = self._test(each) if isinstance(each, Label) else self._number(each)

    def prepare(self, model: Predictor) -> None:
        levels = {input_name(column.name): column.levels for column in model.encoder.categories}

        def code(text: Tensor) -> Tensor:
            return matching.codes(self.g, text, levels[text.name], values.Positions(levels[text.name]))

        self.g.recode(code)
        if model.encoder.period and model.encoder.columns:
            self.g.fix_input(AFTER, np.nan if model.encoder.after is None else model.encoder.after)
        if "supported" in self.g.outputs:
            self.g.rename_output("supported", "/supported/all")

    def model(self) -> bytes:
        """Build the decision graph, and return it as a serialised ONNX model."""
        g = self.g
        goal = self.goal
        positions = np.arange(len(goal.arms))[:, None]

        def of_arm(table: Tensor, arm: Tensor) -> Tensor:
            return g.sum(g.where(g.equal(arm[None], positions), table, 0.0), 0)

        utilities = self.values(goal.utilities)
        table = g.stack(utilities)
        open = self.open if goal.rules else goal.arms.choosable(g, self.supported, self.open)
        offered = g.where(open, table, -np.inf)
        broken = g.isnan(0.0 * g.sum(g.where(self.open, table, 0.0), 0))
        costs = g.stack(self.values(goal.costs)) if goal.costs else g.constant(goal.unit_costs(1))
        errors = goal.roundings(g, utilities, self.means, self.supports, self.columns)

        def near_the_best(worth: Tensor) -> Tensor:
            return g.stack(near_best(g, [worth[arm] for arm in range(len(errors))], errors))

        near = near_the_best(offered)
        decision = g.argmax(g.where(near, -costs, -np.inf), 0)
        tied = g.where(near, g.max(offered, 0)[None], table)
        offered = g.where(open, tied, -np.inf)
        gain = g.max(offered, 0) - g.max(g.where(g.equal(decision[None], positions), -np.inf, offered), 0)
        if goal.cutoff is not None:
            net = g.where(open, table - goal.cutoff * costs, -np.inf)
            decision = g.argmax(g.where(near_the_best(net), -costs, -np.inf), 0)
        broken = broken | (g.sum(g.where(self.open, 1.0 - g.double(g.isfinite(costs) & (costs >= 0.0)), 0.0), 0) > 0.0)
        gain = g.where(broken, np.nan, g.where(g.isfinite(gain), gain, 0.0))
        for rule in goal.rules.values():
            ruled = evaluate(g, rule.tree, None, self.columns) + self.laws[0].zeros[0]
            broken = broken | g.isnan(ruled)
            decision = g.cast(g.where(of_arm(g.double(self.open), ruled) > 0.0, ruled, goal.fallback), INDEX)
        decision = g.where(broken, g.indices(-1), decision)

        outputs = {"decision": decision, "arm": g.names(decision, goal.arms.names), "gain": gain}
        outputs |= {f"utility_{arm}": utility for arm, utility in enumerate(utilities)}
        outputs |= {name: tensor for name, tensor in g.outputs.items() if name.startswith("mean_")}
        outputs["supported"] = g.sum(g.where(open, 1.0 - g.double(self.supported), 0.0), 0) <= 0.0
        more = {f"eligible_{arm}": self.open[arm] for arm in sorted(goal.eligible)}
        if len(self.means) > 1:
            more |= {f"mean_{at}_{arm}": mean for at, means in enumerate(self.means) for arm, mean in enumerate(means)}
        if goal.arms.reference is not None:
            more["uplift"] = g.where(broken, np.nan, of_arm(tied, decision) - tied[goal.arms.reference])
        if goal.arms.doses:
            more["dose"] = g.where(broken, np.nan, of_arm(g.constant(np.array(goal.arms.values)[:, None]), decision))
        if goal.costs:
            more["cost"] = g.where(broken, np.nan, of_arm(costs, decision))
        outputs |= {f"/{name}" if name in g.inputs else name: tensor for name, tensor in more.items()}
        facts = {"arms": goal.arms.names, "outcomes": self.outcomes, "goal": goal.describe()}
        return g.model(outputs, {name: json.dumps(fact) for name, fact in facts.items()})

    def _name(self, column: str) -> str:
        return input_name(self.covariates.get(column) or column)

    def _number(self, column: str) -> Tensor:
        name = self._name(column)
        is_text = name in self.g.inputs and self.g.inputs[name].dtype == TEXT
        return self.g.input(f"column:number:{column}" if is_text else name, DOUBLE)

    def _test(self, label: Label) -> Tensor:
        """Return a tensor that is 1 where the column equals the label, 0 where not, and NaN where that is unknown.

        A column that is not a covariate becomes a text input, unless the goal also uses it as a number or only asks
        whether it is empty.
        """
        g = self.g
        inputs = self.goal.inputs
        texts = {each.text for each in inputs if isinstance(each, Label) and each.column == label.column}
        given = g.input(self._name(label.column), DOUBLE if label.column in inputs or texts == {ANY_GAP} else TEXT)
        if given.dtype == TEXT:
            levels = self.levels.get(key(label.column), ())
            near = [level for level in levels if key(level).lstrip("0") == key(label.text).lstrip("0")]
            code = matching.codes(
                g, given, [label.text, *spellings(label.text), *near], partial(_answers, label, levels)
            )
            return g.where(g.equal(code, float(_UNKNOWN)), np.nan, g.double(g.equal(code, float(_TRUE))))
        if label.asks_if_empty:
            return g.double(g.isnan(given))
        return g.where(g.isnan(given), np.nan, g.double(g.equal(given, _as_number(label))))


def _answers(label: Label, levels: Sequence[str], cells: pd.Series) -> np.ndarray:
    """Compare each cell with the label in Python, and return `_TRUE`, `_UNKNOWN` or -1 (false) for each."""
    answers = matches(cells, label, levels, keep_na=na_is_label(label, levels, values.Spelling()))
    return np.select([answers == 1, np.isnan(answers)], [_TRUE, _UNKNOWN], -1)


def _as_number(label: Label) -> float:
    with suppress(ValueError):
        number = float(values.BOOLEANS.get(key(label.text), label.text))
        if matches(pd.Series([number]), label, ())[0] == 1:
            return number
    raise InputError(f"Column {quote(label.column)} holds numbers, so it is never {quote(label.text)}.")
