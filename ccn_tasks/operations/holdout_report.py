"""The evaluation of a retraining's own model, on the permanent holdout."""

from dataclasses import replace

from ccn_tasks.data.study import splits
from ccn_tasks.evaluation.crossfit import cross_fitting
from ccn_tasks.evaluation.crossfit.folds import judge_fold
from ccn_tasks.evaluation.report.page import Evaluation
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.study import Study

COVERS = (
    "Each interval covers the value of this very bundle's policy. The rows are the permanent holdout, on which it was "
    "not trained."
)


def evaluate_on_holdout(model: Fitted, study: Study) -> Evaluation:
    """Evaluate a model under the study's policy. Nothing is trained.

    The holdout is still split into folds, since a rival, such as the best single arm, is chosen on the other folds.
    """
    sample = study.sample()
    goal = study.goal(sample)
    test = sample[splits.lasting_holdout(sample.key)]
    # A budget is for the whole table.
    test = replace(test, stands_for=test.counts * sample.counts.sum() / test.counts.sum())
    cross_fitting.check(test, goal, study.subgroups)
    masks = (splits.held_out(test.key, fold, study.settings.seed) for fold in range(splits.FOLDS))
    folds = [judge_fold(model, test, held, goal) for held in masks if held.any()]
    evaluation = cross_fitting.assemble(test, goal, folds, study.subgroups)
    return replace(evaluation, metrics=evaluation.metrics | {"interval_covers": COVERS})
