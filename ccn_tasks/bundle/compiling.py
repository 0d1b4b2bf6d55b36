"""Compiling a goal into graphs that start from raw columns."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
import pandas as pd

from ccn_tasks.bundle.graph import DOUBLE, INDEX, TEXT, Graph, Tensor
from ccn_tasks.bundle.manifest import input_name
from ccn_tasks.bundle.runtime import Program
from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header, key
from ccn_tasks.decision.columns import levels_of, matches, spellings
from ccn_tasks.decision.criteria import Criterion
from ccn_tasks.decision.engines.benefit import leads
from ccn_tasks.decision.goal import Goal
from ccn_tasks.decision.language import ANY_GAP, Label, evaluate
from ccn_tasks.errors import InputError, quote
from ccn_tasks.outcome.predictor import Predictor, make_law

CACHED = 2**17  # values in a tensor that stay in the processor's cache
_UNKNOWN = 2  # the code of a test that is neither false nor true


class _Compiler:
    """A model's graph, and what a goal makes of its outputs. Tables are (arms, rows)."""

    def __init__(self, model: Predictor, base: bytes, goal: Goal) -> None:
        self.g = g = Graph(onnx.load_from_string(base))
        self.goal = goal
        self.share = model.members.share
        self.columns: dict[str | Label, Tensor] = {}
        self.members = [
            make_law(g, model.support, *(g.outputs.get(f"{part}_{arm}") for part in ("chance", "location", "scale")))
            for arm in range(len(goal.arms))
        ]
        self.laws = [law.pooled(self.share) for law in self.members]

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
        return g.concatenate(by_arm) > 0.0


class EngineGraphs(_Compiler):
    """Graphs for our own scoring. They take the codes of `Encoder.cells`, and each of the goal's inputs by position."""

    def __init__(self, model: Predictor, base: bytes, goal: Goal, block: int) -> None:
        super().__init__(model, base, goal)
        self.block = block
        self.columns = {each: self.g.input(f"/input/{at}", DOUBLE) for at, each in enumerate(goal.inputs)}
        self.g.take_codes_as_given()  # handing onnxruntime strings is slow, and holds Python's lock

    def utilities(self) -> Program:
        """Each arm's expected utility, and nothing else."""
        return self._program({"/utilities": self.g.stack(self.values(self.goal.utilities))})

    def disagreement(self) -> Program:
        """Each member's utilities, and the variance of the utility that would be observed."""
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
        """Makarov's bounds for each pair of arms, or None if a utility has no quick form of them."""
        with np.errstate(all="ignore"):
            bounds = leads(self.laws, [utility.sure_tree for utility in self.goal.utilities], self.columns)
        return None if bounds is None else self._program({"/bounds": bounds})

    def expectations(self, levels: Sequence[float]) -> Program:
        """All that a decision needs, with the outcome's quantiles at these levels."""
        g = self.g
        goal = self.goal
        outputs = {
            "/utilities": g.stack(self.values(goal.utilities)),
            "/means": g.stack([g.outputs[f"mean_{arm}"] for arm in range(len(self.laws))]),
            "supported": g.outputs["supported"],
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
    """One graph from raw columns to the decision, as docs/bundle.md describes it."""

    def __init__(self, model: Predictor, base: bytes, goal: Goal) -> None:
        super().__init__(model, base, goal)
        self.covariates = Header(model.encoder.names)
        self.levels = levels_of(model.encoder)
        for each in goal.inputs:
            self.columns[each] = self._test(each) if isinstance(each, Label) else self._number(each)

    def model(self) -> bytes:
        """The serialised ONNX model."""
        g = self.g
        goal = self.goal
        positions = np.arange(len(goal.arms))[:, None]

        def of_arm(table: Tensor, arm: Tensor) -> Tensor:
            return g.sum(g.where(g.equal(arm[None], positions), table, 0.0), 0)

        utilities = self.values(goal.utilities)
        table = g.stack(utilities)
        offered = g.where(self.open, table, -np.inf) if goal.eligible else table
        broken = g.isnan(0.0 * g.sum(g.where(self.open, table, 0.0), 0))
        costs = g.stack(self.values(goal.costs)) if goal.costs else g.constant(goal.unit_costs(1))
        decision = g.argmax(g.where(g.equal(offered, g.max(offered, 0)[None]), -costs, -np.inf), 0)
        gain = g.max(offered, 0) - g.max(g.where(g.equal(decision[None], positions), -np.inf, offered), 0)
        gain = g.where(broken, np.nan, g.where(g.isfinite(gain), gain, 0.0))
        for rule in goal.rules.values():
            ruled = evaluate(g, rule.tree, None, self.columns) + self.laws[0].zeros[0]
            broken = broken | g.isnan(ruled)
            decision = g.cast(g.where(of_arm(g.double(self.open), ruled) > 0.0, ruled, goal.fallback), INDEX)
        decision = g.where(broken, g.indices(-1), decision)

        outputs = {"decision": decision, "arm": g.names(decision, goal.arms.names), "gain": gain}
        outputs |= {f"utility_{arm}": utility for arm, utility in enumerate(utilities)}
        outputs |= {name: tensor for name, tensor in g.outputs.items() if name.startswith("mean_")}
        outputs["supported"] = g.outputs["supported"]
        more = {f"eligible_{arm}": self.open[arm] for arm in sorted(goal.eligible)}
        if goal.arms.reference is not None:
            more["uplift"] = g.where(broken, np.nan, of_arm(table, decision) - utilities[goal.arms.reference])
        if goal.costs:
            more["cost"] = g.where(broken, np.nan, of_arm(costs, decision))
        outputs |= {f"/{name}" if name in g.inputs else name: tensor for name, tensor in more.items()}
        return g.model(outputs, {"arms": json.dumps(goal.arms.names), "goal": json.dumps(goal.describe())})

    def _name(self, column: str) -> str:
        return input_name(self.covariates.get(column) or column)

    def _number(self, column: str) -> Tensor:
        name = self._name(column)
        is_text = name in self.g.inputs and self.g.inputs[name].dtype == TEXT
        return self.g.input(f"column:number:{column}" if is_text else name, DOUBLE)

    def _test(self, label: Label) -> Tensor:
        """A further column comes in as text if it is compared with text, and is never used as a number."""
        g = self.g
        inputs = self.goal.inputs
        texts = {each.text for each in inputs if isinstance(each, Label) and each.column == label.column}
        given = g.input(self._name(label.column), DOUBLE if label.column in inputs or texts == {ANY_GAP} else TEXT)
        if given.dtype == TEXT:
            code = g.double(g.codes(given, _answers(label, self.levels.get(key(label.column), ()))))
            return g.where(g.equal(code, float(_UNKNOWN)), np.nan, g.double(g.equal(code, 1.0)))
        if label.asks_if_empty:
            return g.double(g.isnan(given))
        return g.where(g.isnan(given), np.nan, g.double(g.equal(given, _as_number(label))))


def _answers(label: Label, levels: Sequence[str]) -> dict[str, int]:
    """What the test gives in Python for each likely spelling, where that is not false."""
    words = [*values.MISSING, "NaN", "NaT", " ", label.text, *spellings(label.text), *levels]
    words += [word.lstrip("0") or "0" for word in words if word.isdecimal()]
    words += [f"{word}.0" for word in words if word.isdecimal()]
    cells = sorted({case(word) for word in words for case in (str.lower, str.upper, str.title, str)})
    answers = np.nan_to_num(matches(pd.Series(cells, dtype="str"), label, levels), nan=_UNKNOWN)
    return {text: int(answer) for text, answer in zip(cells, answers, strict=True) if answer}


def _as_number(label: Label) -> float:
    with suppress(ValueError):
        number = float(values.BOOLEANS.get(key(label.text), label.text))
        if matches(pd.Series([number]), label, ())[0] == 1:
            return number
    raise InputError(f"Column {quote(label.column)} holds numbers, so it is never {quote(label.text)}.")
