"""The training loop of the neural models, with early stopping on validation students."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits

from kt_ray.models.base import Weights, validation_score, validation_students, without_students
from kt_ray.models.histories import Histories
from kt_ray.models.neural.optimizer import Optimizer
from kt_ray.models.neural.recipe import Recipe
from kt_ray.models.shards import Shards

_ROWS_PER_PREDICTION_BATCH = 8192
_SHARDS_OF_VALIDATION = 4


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
        score_to_beat, epoch_of_last_gain = -np.inf, 0
        for epoch in range(model.epochs):
            for number in rng.permutation(len(shards)):
                chunks = without_students(shard(number), held[number]).chunks(model.chunk)
                run_epoch(model, network, optimizer, chunks, epoch, rng)
            p = np.concatenate([_probabilities(optimizer.result, part) for part in validation])
            score = validation_score(answers, p)
            if score > best_score or not best:
                best_score, best_epoch = score, epoch
                best = {name: value.cpu().numpy().copy() for name, value in optimizer.result.state_dict().items()}
            if score > score_to_beat:
                score_to_beat, epoch_of_last_gain = score + model.min_gain, epoch
            if epoch - epoch_of_last_gain >= model.patience:
                break
    return {**best, "best_epoch": np.array(best_epoch + 1.0), "validation_auc": np.array(best_score)}


def run_epoch(
    model: Recipe,
    network: nn.Module,
    optimizer: Optimizer,
    chunks: Histories,
    epoch: int,
    rng: np.random.Generator,
) -> None:
    network.train()
    order, batch_size = rng.permutation(chunks.n_students), model.chunks_per_batch(chunks)
    if model.pads:
        order = order[np.argsort(np.diff(chunks.offsets)[order], kind="stable")]
    for first in rng.permutation(np.arange(0, order.size, batch_size)):
        batch = chunks.select(order[first : first + batch_size])
        logits = network(batch)
        correct = torch.from_numpy(batch.correct).to(logits)
        optimizer.step(binary_cross_entropy_with_logits(logits, correct, reduction="sum") / batch_size, epoch)


def rows_of(table: torch.Tensor, index: NDArray[Any]) -> torch.Tensor:
    return table.index_select(0, torch.as_tensor(index, dtype=torch.int64, device=table.device))


def trained_network(model: Recipe, weights: Weights, n_known: int, n_items: int) -> nn.Module:
    weights = weights | {name: _with_mean_skill(weights[name], n_known) for name in model.skill_tables}
    with torch.random.fork_rng():
        network = model.network(n_known + 1 if model.skill_tables else n_known, n_items)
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
