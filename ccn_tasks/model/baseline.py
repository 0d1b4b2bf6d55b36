"""Training the wide baseline: one member for each fold, and then one network that follows them all."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model import losses
from ccn_tasks.model.batches import BLOCK, limits, outcomes
from ccn_tasks.model.judge import Judge
from ccn_tasks.model.layers import Dense, Embedding, Piecewise
from ccn_tasks.model.mixtures import Family, body_moments
from ccn_tasks.model.optimiser import Optimiser
from ccn_tasks.model.representation import Represented
from ccn_tasks.model.tensors import TORCH, each_part, joined, tensor
from ccn_tasks.model.training import Run
from ccn_tasks.model.wide import Inputs, Wide, wide_law
from ccn_tasks.outcome.law import Law
from ccn_tasks.regression.rows import Rows
from ccn_tasks.regression.threads import side_by_side

EMBEDDING, PIECES = 4, 40
MOST_PLAIN, MOST_CURVED = 200, 40
GROUP = 2  # members that train as one batched computation. Groups run side by side
CHECKS, CHECKED_ROWS = 12, 2000
PATIENCE = 0.3  # as a share of the steps
AVERAGING = 0.04  # each step's share in the running average of the weights
CENTRE_STRESS, CLOSE = 0.3, 0.2  # nats for each spread by which the student misses the centre, beyond CLOSE spreads
WARMING = 20
LEAST_VARIANCE = 0.75  # members that memorise their rows look further apart than they are on new ones
MEDIAN_DEVIATION = 0.6745  # of a standard normal
STUDENT_RATE, STUDENT_STEPS = 0.6, 1.2  # as multiples of the members'


@dataclass(frozen=True)
class Schedule:
    """Capacity and training, which grow with the table."""

    width: int
    depth: int
    steps: int
    batch: int
    shrink: float  # the trunk's weight decay at each step

    @classmethod
    def of(cls, rows: int, steps: int | None) -> "Schedule":
        return cls(
            width=64 if rows < 40_000 else 96 if rows < 300_000 else 128,
            depth=3 if rows < 4000 else 4,
            steps=steps or int(np.clip(20 * rows**0.42, 400, 5000)),
            batch=int(np.clip(rows // 16, 128, 512 if rows < 100_000 else 1024)),
            shrink=0.004 * min(1.0, 4000 / rows),
        )


@dataclass(frozen=True)
class Members:
    groups: list[Wide]
    schedule: Schedule

    def held_out(self, rows: Rows) -> np.ndarray:
        """(arms, outputs, rows): each row under the member that never saw it."""
        found = np.empty((rows.arms, self.groups[0].shared.bias.shape[1], len(rows)), np.float32)
        for fold, member in enumerate(self.each()):
            held = rows[rows.fold == fold]
            found[..., rows.fold == fold] = _outputs(member, _inputs(member, held.x.T, _codes(held)))[0].numpy()
        return found

    def each(self) -> list[Wide]:
        return [group.map(itemgetter([at])) for group in self.groups for at in range(len(group.gain))]


def train_members(rows: Rows, run: Run, numeric: np.ndarray, relevance: Callable[[], np.ndarray]) -> Members:
    """`numeric` marks the features that do not come from a category. `relevance` ranks them if they are too many."""
    schedule = Schedule.of(len(rows), run.steps)
    plain = np.flatnonzero(numeric) if numeric.any() else np.zeros(1, int)
    curved = np.array([at for at in plain if len(np.unique(rows.x[:5000, at])) > 2], int)
    if len(plain) > MOST_PLAIN or len(curved) > MOST_CURVED:
        rank = -relevance()
        plain, curved = (
            np.sort(at[np.argsort(rank[at], stable=True)[:most]])
            for at, most in ((plain, MOST_PLAIN), (curved, MOST_CURVED))
        )
    folds = np.array_split(np.arange(rows.folds), math.ceil(rows.folds / GROUP))
    return Members(
        side_by_side([partial(_train_group, own, rows, run, schedule, plain, curved) for own in folds]), schedule
    )


def follow(members: Members, made_up: Represented, run: Run) -> Wide:
    """One network, taught on made-up rows by the members' mixtures once they are moved to their common centre."""
    family, teachers = run.family, members.each()
    schedule = replace(members.schedule, steps=math.ceil(STUDENT_STEPS * members.schedule.steps), shrink=0.0)
    rng, inputs = np.random.default_rng(run.seed), _inputs(teachers[0], made_up.x, made_up.codes)
    arms = tensor(rng.integers(len(made_up.e), size=(1, made_up.e.shape[1])))

    def taught(at: Tensor) -> tuple[losses.Probes, Tensor, Tensor]:
        outputs = torch.cat(
            [
                _of_arm(group(TORCH, _picked(inputs, at.expand(len(group.gain), -1))), arms[0, at])
                for group in members.groups
            ]
        )
        if family.support.body:
            outputs[:, 0] = outputs[:, 0].mean(0)
        law = wide_law(TORCH, family, outputs)
        source = each_part(law, itemgetter([rng.integers(len(outputs))]))
        probes = losses.draw_probes([source], losses.probe_noise(rng, 1, at.shape[1]))
        return probes, losses.g(law, probes).mean(0, keepdim=True), outputs.mean(0)

    blocks = torch.arange(arms.shape[1])[None].split(schedule.batch, 1)
    lessons = [(_picked(inputs, at), arms[0, at], *taught(at)) for at in blocks]
    noise = float(torch.cat([mean[1] for *_, mean in lessons]).exp().mean()) if family.support.body else 1.0

    def loss(network: Wide) -> Tensor:
        block, arm, probes, labels, mean = lessons[rng.integers(len(lessons))]
        outputs = _of_arm(network(TORCH, block), arm)
        # The g-loss has no slope once the centre is many spreads out, so the centre is also held directly.
        astray = F.smooth_l1_loss(outputs[0, 0] / noise, mean[0] / noise, beta=CLOSE)
        return losses.g_loss(wide_law(TORCH, family, outputs), probes, labels).mean() + CENTRE_STRESS * astray

    return _descend(teachers[0], loss, schedule, replace(run, device=torch.device("cpu")), pace=STUDENT_RATE)


def variance_ratio(student: Wide, members: Members, family: Family, rows: Rows) -> float:
    """The variance that the student needs, over what held-out rows showed for single members.

    It lacks a member's own error, and has its own in following them.
    """
    inputs, arm = _inputs(student, rows.x.T, _codes(rows)), tensor(rows.arm[None])
    own, *every = (_of_arm(_outputs(each, inputs), arm) for each in (student, *members.each()))
    spread = body_moments(wide_law(TORCH, family, own))[1][0, 0].sqrt().numpy()
    centres = torch.cat(every)[:, 0].numpy()
    missed, apart = (
        (np.median(np.abs(each - centres.mean(0)) / spread) / MEDIAN_DEVIATION) ** 2
        for each in (own[0, 0].numpy(), rows.own(centres))
    )
    return float(max(1 + missed - apart * rows.folds / (rows.folds - 1), LEAST_VARIANCE))


def _train_group(
    folds: np.ndarray, rows: Rows, run: Run, schedule: Schedule, plain: np.ndarray, curved: np.ndarray
) -> Wide:
    family, rng = run.family, np.random.default_rng([run.seed, folds[0]])
    start = _blank(rows, family, schedule, len(folds), plain, curved, rng)
    inputs = _inputs(start, rows.x.T, _codes(rows))
    arm, weight = tensor(rows.arm, run.device), tensor(rows.weight / rows.weight.mean(), run.device)
    y, on_device = outcomes(family, rows).to(run.device), _on(inputs, run.device)
    censored = limits(family.support, rows, run.device)
    seen = [np.flatnonzero(rows.fold != fold) for fold in folds]
    noise = losses.probe_noise(rng, len(folds), 8 * schedule.batch, run.device)

    def loss(network: Wide) -> Tensor:
        at = tensor(np.stack([own[rng.integers(len(own), size=schedule.batch)] for own in seen]), run.device)
        law = wide_law(TORCH, family, _of_arm(network(TORCH, _picked(on_device, at)), arm[at]))
        probes = losses.draw_probes([law], noise[..., _window(rng, schedule)])
        labels = probes.labels(y[at][:, None], None if censored is None else censored[at][:, None], [law])
        return (losses.g_loss(law, probes, labels) * weight[at]).mean(1).sum()

    held = [np.flatnonzero(rows.fold == fold) for fold in folds]
    at = np.stack([np.resize(own, min(max(map(len, held)), CHECKED_ROWS)) for own in held])
    judged, held_inputs = rows[at.ravel()], _picked(inputs, tensor(at))

    def held_out(network: Wide) -> Law:
        law = wide_law(TORCH, family, _of_arm(network(TORCH, held_inputs), tensor(rows.arm[at])))
        return joined([each_part(law, itemgetter([member])) for member in range(len(folds))], 2)

    def better(first: Wide, second: Wide) -> bool:
        laws = [held_out(first), held_out(second)]
        judge = Judge.of(laws, judged, run.seed)
        return judge.loss(laws[0]) < judge.loss(laws[1])

    return _descend(start, loss, schedule, run, better=better)


def _descend(
    start: Wide,
    loss: Callable[[Wide], Tensor],
    schedule: Schedule,
    run: Run,
    *,
    pace: float = 1.0,
    better: Callable[[Wide, Wide], bool] | None = None,
) -> Wide:
    """The running average of the weights: at the end, or where it was best."""
    optimiser = _optimiser(start, schedule, run)
    average, steps = optimiser.values.clone(), schedule.steps
    best, best_step = optimiser.at_rest(), 0
    for step in range(1, steps + 1):
        optimiser.differentiate(loss(optimiser.layer))
        optimiser.step(pace * min(1.0, step / WARMING, 1.5 * (1 - (step - 1) / steps)))
        average.lerp_(optimiser.values, max(AVERAGING, 1 / step))
        run.progress(1)
        if better and (steps - step) % max(steps // CHECKS, 1) == 0:
            if better(now := optimiser.at_rest(average), best):
                best, best_step = now, step
            elif step - best_step > PATIENCE * steps:
                break
    return best if better else optimiser.at_rest(average)


def _optimiser(start: Wide, schedule: Schedule, run: Run) -> Optimiser[Wide]:
    at = start.positions()
    speed, shrink = np.full(len(start.vector()), 0.005), np.zeros(len(start.vector()))
    embeddings = [*([at.numbers.steps] if at.numbers else []), *([at.categories.table] if at.categories else [])]
    for weights in embeddings:
        speed[weights], shrink[weights] = 0.03, 0.009
    for layer in at.trunk:
        speed[layer.weight], shrink[layer.weight] = 0.04, schedule.shrink
    speed[at.gain] = 0.02
    speed[at.own.weight], shrink[at.own.weight] = 0.002, 0.009
    speed[at.own.bias] = 0.02
    if not run.family.support.body and run.family.atoms == 2:  # the centre says it all
        for weights in (at.shared.weight, at.own.weight, at.own.bias):
            speed[weights.reshape(len(weights), -1, 4, weights.shape[2])[:, :, 1:]] = 0
    return Optimiser(start, speed, run.device, memory=0.95, shrink=shrink, matrices=[each.weight for each in at.trunk])


def _blank(
    rows: Rows,
    family: Family,
    schedule: Schedule,
    members: int,
    plain: np.ndarray,
    curved: np.ndarray,
    rng: np.random.Generator,
) -> Wide:
    numbers = Piecewise.blank(rows.x[:50_000, curved].T, members, EMBEDDING, PIECES) if len(curved) else None
    categories = None if rows.codes is None else Embedding.blank(rows.codes.T, members, EMBEDDING)
    embedded = len(curved) + (0 if rows.codes is None else rows.codes.shape[1])
    inputs, width = len(plain) + EMBEDDING * embedded, schedule.width
    trunk = [Dense.random(rng, (members, width, inputs), (len(plain) + embedded) ** -0.5, 0.3)]
    trunk += [Dense.random(rng, (members, width, width), width**-0.5, 0.3) for _ in range(schedule.depth - 1)]
    level = np.append([0.0, -0.2], family.plain_parts(rows.y, rows.weight))
    shared = Dense(np.zeros((members, len(level), width)), np.tile(level[:, None], (members, 1, 1)))
    own = Dense(*(np.zeros((members, rows.arms * len(level), size)) for size in (width, 1)))
    return Wide(plain, curved, numbers, categories, np.ones((members, 1, inputs)), tuple(trunk), shared, own)


def _of_arm(outputs: Tensor, arm: Tensor) -> Tensor:
    """Each row's outputs under one arm. `arm` is (members or 1, rows)."""
    return outputs.gather(1, arm[:, None, None].expand(len(outputs), 1, outputs.shape[2], -1))[:, 0]


def _codes(rows: Rows) -> np.ndarray | None:
    return None if rows.codes is None else rows.codes.T


def _inputs(network: Wide, x: np.ndarray, codes: np.ndarray | None) -> Inputs:
    return Inputs(*(None if part is None else tensor(part) for part in network.inputs(NUMPY, x, codes)))


def _on(inputs: Inputs, device: torch.device) -> Inputs:
    return Inputs(*(None if part is None else part.to(device) for part in inputs))


def _picked(inputs: Inputs, at: Tensor) -> Inputs:
    """Each member's own rows. `at` is (members, rows)."""
    return Inputs(*(None if part is None else part[0][:, at].transpose(0, 1).contiguous() for part in inputs))


def _window(rng: np.random.Generator, schedule: Schedule) -> slice:
    start = int(rng.integers(7 * schedule.batch))
    return slice(start, start + schedule.batch)


def _outputs(member: Wide, inputs: Inputs) -> Tensor:
    blocks = torch.arange(inputs.plain.shape[2])[None].split(BLOCK // 4, 1)
    return torch.cat([member(TORCH, _picked(inputs, at)) for at in blocks], 3)
