"""The g-loss is a proper scoring rule: of all laws, the true one has the least."""

import numpy as np
import pytest
import torch
from studies import SUPPORTS, made_up

from ccn_tasks.designs.responses.training import censored_labels, truncated_cdf
from ccn_tasks.model.nn import losses
from ccn_tasks.model.nn.tensors import TORCH, each_part, tensor

ROWS = 20_000


def everyone(outcome):
    """The one row's law in torch, for many rows."""
    return each_part(outcome.members, lambda part: tensor(np.repeat(part, ROWS, 2)), TORCH)


def slopes(outcome, y, censored=None, unseen=None):
    """The g-loss's mean slope in each component's location, or in each atom's log mass."""
    law = everyone(outcome)
    moved = torch.zeros(1, (law.location if law.support.body else law.mass).shape[1], 1, requires_grad=True)
    changes = {"location": law.location + moved} if law.support.body else {"mass": (law.mass.log() + moved).softmax(1)}
    law = type(law)(**vars(law) | changes)
    probes = losses.draw_probes(law, np.random.default_rng([0, 1]))  # a stream that no sample shares
    given = y, censored, unseen
    y, censored, unseen = (None if each is None else losses.latent(law.support, torch.tensor(each)) for each in given)
    labels = probes.labels(y) if censored is None else censored_labels(law, probes, y, censored)
    g = losses.cdf_at(law, probes) if unseen is None else truncated_cdf(law, probes, unseen)
    losses.g_loss(g, probes, labels).mean().backward()
    return moved.grad.abs().max().item()


@pytest.mark.parametrize("name", SUPPORTS)
def test_the_loss_is_level_at_the_true_law_and_not_at_another(name):
    true, other = (made_up(SUPPORTS[name], rows=1, seed=seed, members=1) for seed in (0, 1))
    y = true.sample(ROWS, seed=0)[:, 0]
    assert slopes(true, y) < 0.015
    assert slopes(other, y) > 0.05


def test_censoring_leaves_the_true_law_level_only_if_the_loss_is_told_of_it():
    true = made_up(SUPPORTS["skewed"], rows=1, members=1)
    time, left = (true.sample(ROWS, seed=seed)[:, 0] for seed in (0, 1))
    seen = np.minimum(time, left)
    assert slopes(true, seen, np.where(time > left, left, np.nan)) < 0.015
    assert slopes(true, seen) > 0.1


def test_late_entry_leaves_the_true_law_level_only_if_the_loss_is_told_of_it():
    true = made_up(SUPPORTS["skewed"], rows=1, members=1)
    time, entry = (true.sample(3 * ROWS, seed=seed)[:, 0] for seed in (0, 1))
    time, entry = (each[time > entry][:ROWS] for each in (time, entry))
    assert slopes(true, time, unseen=np.stack([0 * entry, entry])) < 0.015
    assert slopes(true, time) > 0.1


def test_the_loss_is_the_cross_entropy_of_the_cdf_at_the_probes():
    outcome = made_up(SUPPORTS["real"], rows=1, members=1)
    law = everyone(outcome)
    probes = losses.probes_at(law.support, torch.tensor([[[0.5]]]), torch.ones(1))
    below = outcome.cdf(3.0 + 2.0 * 0.5)[0]
    loss = losses.g_loss(losses.cdf_at(law, probes), probes, probes.labels(torch.tensor([0.0, 1.0]).repeat(ROWS // 2)))
    np.testing.assert_allclose(loss[0, :2], [-np.log(below), -np.log(1 - below)], rtol=1e-4)
