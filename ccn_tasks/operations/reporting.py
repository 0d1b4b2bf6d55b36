"""The evaluation of a retraining's bundle, on the permanent holdout that it never saw."""

from dataclasses import replace
from pathlib import Path

from ccn_tasks.data.study import splits
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.goal import Goal
from ccn_tasks.errors import InputError
from ccn_tasks.evaluation.assembling import evaluate_new_rows
from ccn_tasks.evaluation.report.names import naming
from ccn_tasks.evaluation.report.page import Evaluation
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.study import Study

COVERS = "Each interval covers the value of this bundle's policy, on the permanent holdout that it was not trained on."


def evaluate_on_holdout(model: Path, study: Study, bare: Sample) -> Evaluation:
    """Return the evaluation of the study's policy on the permanent holdout, for the saved `model`.

    If the table cannot support that, as when only cohorts have one of the policy's columns, the utility is the outcome
    itself. `bare` is the study's sample without the columns that only its expressions use.
    """
    fitted = Fitted.from_bytes(model.read_bytes())
    try:
        sample = study.sample() if study.personal else bare
        evaluation = _evaluate(fitted, sample, study.goal(sample), study.subgroups)
    except InputError as error:
        evaluation = _evaluate(fitted, bare, Goal.of(bare.arms), [])
        caveat = (
            f"This values the outcome alone, since the study's policy cannot be evaluated on this table. {error.public}"
        )
        evaluation = evaluation.with_study({"doubts": [caveat.removesuffix("."), *bare.notes.get("doubts", ())]})
    return evaluation.with_study(naming(bare, study.title, study.label, also=study.personal))


def _evaluate(model: Fitted, sample: Sample, goal: Goal, subgroups: list[str]) -> Evaluation:
    held = splits.permanent_holdout(sample.key)
    # A budget is for the whole table, which the holdout stands for.
    test = replace(sample[held], stands_for=sample.counts[held] * sample.counts.sum() / sample.counts[held].sum())
    return evaluate_new_rows(model, test, goal, subgroups, COVERS)
