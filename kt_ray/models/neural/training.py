"""The training loop of the neural models, with early stopping on validation students."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from kt_ray.models.base import Weights, validation_score, validation_students, without_students
from kt_ray.models.histories import Histories
from kt_ray.models.neural.recipe import Recipe
from kt_ray.models.shards import Shards

_ROWS_PER_PREDICTION_BATCH = 8192
_SHARDS_OF_VALIDATION = 4
# The DKVMN paper's recipe.
_MOMENTUM, _GRADIENT_NORM, _DECAY, _EPOCHS_PER_DECAY = 0.9, 1.5625, 0.667, 20


def device() -> torch.device:
    """Ray shows a task only the GPU that it was given."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def fit(model: Recipe, shards: Shards | list[Histories], rng: np.random.Generator) -> Weights:
    """The weights of the epoch with the best validation AUC. An epoch takes the shards one at a time."""

    def shard(number: int) -> Histories:
        return model.as_seen(shards[number])[0]

    # The validation students stay in memory, so their number stops growing after a few shards.
    share = model.validation_share * min(1, _SHARDS_OF_VALIDATION / len(shards))
    held, validation = [], []
    for histories in map(shard, range(len(shards))):
        held.append(validation_students(histories, share, rng))
        validation.append(histories.select(held[-1]))
    answers = np.concatenate([part.correct for part in validation])
    with torch.random.fork_rng():
        torch.manual_seed(int(rng.integers(2**63)))
        network = model.network(validation[0].skills.size, validation[0].items.size).to(device())
        optimizer = Optimizer(model, network)
        best: Weights = {}
        best_score, best_epoch = -np.inf, 0
        for epoch in range(model.epochs):
            for number in rng.permutation(len(shards)):
                chunks = without_students(shard(number), held[number]).chunks(model.chunk)
                run_epoch(model, network, optimizer, chunks, epoch, rng)
            score = validation_score(answers, np.concatenate([_probabilities(network, part) for part in validation]))
            if score > best_score or not best:
                best_score, best_epoch = score, epoch
                best = {name: value.cpu().numpy().copy() for name, value in network.state_dict().items()}
            if epoch - best_epoch >= model.patience:
                break
    return {**best, "best_epoch": np.array(best_epoch + 1.0), "validation_auc": np.array(best_score)}


class Optimizer:
    """PyTorch's own update rules, called as functions.

    The first `torch.optim.Adam` of a process loads PyTorch's compiler, which takes 1.4 s. That is half of a whole fit
    on a small log, and on a GPU every fit has a process of its own.
    """

    def __init__(self, model: Recipe, network: nn.Module) -> None:
        self._model = model
        self._parameters: list[torch.Tensor] = [p for p in network.parameters() if p.requires_grad]
        self._first, self._second = ([torch.zeros_like(p) for p in self._parameters] for _ in range(2))
        self._steps = [torch.zeros((), device=p.device) for p in self._parameters]

    def step(self, loss: torch.Tensor, epoch: int) -> None:
        gradients = [g.contiguous() for g in torch.autograd.grad(loss, self._parameters, materialize_grads=True)]
        rate = self._model.learning_rate
        shared: dict[str, Any] = {"weight_decay": 0.0, "maximize": False}
        usual: dict[str, Any]
        with torch.no_grad():
            if self._model.optimizer == "adam":
                moments = {"exp_avgs": self._first, "exp_avg_sqs": self._second, "max_exp_avg_sqs": []}
                usual = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, **moments}
                adam(self._parameters, gradients, state_steps=self._steps, fused=True, lr=rate, **usual, **shared)
            else:
                norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
                clipped = [gradient * (_GRADIENT_NORM / norm).clamp(max=1) for gradient in gradients]
                rate *= _DECAY ** (epoch // _EPOCHS_PER_DECAY)
                usual = {"momentum": _MOMENTUM, "dampening": 0.0, "nesterov": False}
                sgd(self._parameters, clipped, list(self._first), lr=rate, **usual, **shared)


def run_epoch(
    model: Recipe,
    network: nn.Module,
    optimizer: Optimizer,
    chunks: Histories,
    epoch: int,
    rng: np.random.Generator,
) -> None:
    network.train()
    order = rng.permutation(chunks.n_students)
    if model.pads:
        order = order[np.argsort(np.diff(chunks.offsets)[order], kind="stable")]
    for first in rng.permutation(np.arange(0, order.size, model.batch_size)):
        batch = chunks.select(order[first : first + model.batch_size])
        logits = network(batch)
        correct = torch.from_numpy(batch.correct).to(logits)
        optimizer.step(binary_cross_entropy_with_logits(logits, correct, reduction="sum") / model.batch_size, epoch)


def rows_of(table: torch.Tensor, index: NDArray[Any]) -> torch.Tensor:
    return table.index_select(0, torch.as_tensor(index, dtype=torch.int64, device=table.device))


def trained_network(model: Recipe, weights: Weights, n_known: int, n_items: int) -> nn.Module:
    weights = weights | {name: _with_mean_skill(weights[name], n_known) for name in model.skill_tables}
    with torch.random.fork_rng():
        network = model.network(n_known + bool(model.skill_tables), n_items)
    network.load_state_dict({name: torch.tensor(weights[name]) for name in network.state_dict()})
    # A matrix product rounds differently as the batch changes shape. Computing in double precision and
    # keeping single makes equal histories tie exactly, whoever else is in the batch.
    return network.to(device(), torch.float64 if model.predicts_in_double else torch.float32)


def predict(network: nn.Module, data: Histories) -> NDArray[np.float64]:
    as_one_new_skill = replace(data, skill=np.minimum(data.skill, data.n_known_skills))
    return _probabilities(network, as_one_new_skill).astype(np.float32).astype(np.float64)


def _with_mean_skill(table: NDArray[Any], n_skills: int) -> NDArray[Any]:
    """The table may have several rows for each skill, such as one for each answer."""
    return np.concatenate([table, table.reshape(n_skills, -1, *table.shape[1:]).mean(axis=0)])


@torch.no_grad()
def _probabilities(network: nn.Module, data: Histories) -> NDArray[np.float64]:
    network.eval()
    p = np.empty(data.n_rows)
    lengths = np.diff(data.offsets)
    by_length = np.argsort(lengths, kind="stable")
    batch_of = np.cumsum(lengths[by_length]) // _ROWS_PER_PREDICTION_BATCH
    for students in np.split(by_length, np.flatnonzero(np.diff(batch_of)) + 1):
        p[data.rows_of(students)[0]] = torch.sigmoid(network(data.select(students))).cpu().numpy()
    return p
