"""The update rules of the neural models. They are PyTorch's own, called as functions.

The first `torch.optim.Adam` of a process loads PyTorch's compiler, which takes 1.4 s. That is half of a whole fit on a
small log, and on a GPU every fit has a process of its own.
"""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from kt_ray.models.neural.recipe import Recipe

# For `adamw`.
_WEIGHT_DECAY, _WARM_UP_STEPS = 0.1, 10
_STEPS_AVERAGED = 30
# For `sgd`, which is the DKVMN paper's recipe.
_MOMENTUM, _GRADIENT_NORM, _DECAY, _EPOCHS_PER_DECAY = 0.9, 1.5625, 0.667, 20


class Optimizer:
    def __init__(self, model: Recipe, network: nn.Module) -> None:
        self._model, self._n_steps = model, 0
        # The network to validate and to keep. With `adamw` it is a running mean of the weights, which is free of the
        # noise of the last few batches. So it does better, and its validation score says sooner when to stop.
        self.result = deepcopy(network) if model.optimizer == "adamw" else network
        trained = {name: weights for name, weights in network.named_parameters() if weights.requires_grad}
        self._parameters: list[Tensor] = list(trained.values())
        self._means: list[Tensor] = [self.result.get_parameter(name) for name in trained]
        self._buffers = list(zip(self.result.buffers(), network.buffers(), strict=True))
        self._skill_tables = [k for k, name in enumerate(trained) if name in model.skill_tables]
        self._others = [k for k, name in enumerate(trained) if name not in model.skill_tables]
        self._first, self._second = ([torch.zeros_like(p) for p in self._parameters] for _ in range(2))
        self._counts = [torch.zeros((), device=p.device) for p in self._parameters]

    def step(self, loss: Tensor, epoch: int) -> None:
        gradients = [g.contiguous() for g in torch.autograd.grad(loss, self._parameters, materialize_grads=True)]
        self._n_steps += 1
        with torch.no_grad():
            if self._model.optimizer == "adamw":
                self._adamw(gradients)
            elif self._model.optimizer == "adam":
                self._adam(gradients, self._skill_tables + self._others, self._model.learning_rate, weight_decay=0.0)
            else:
                self._sgd(gradients, epoch)

    def _adamw(self, gradients: list[Tensor]) -> None:
        rate = self._model.learning_rate * min(1, self._n_steps / _WARM_UP_STEPS)
        for chosen, factor in ((self._skill_tables, self._model.skill_rate_factor), (self._others, 1)):
            self._adam(gradients, chosen, rate * factor, _WEIGHT_DECAY / factor)
        # Early on the mean has a short memory, or it would hold on to the random start.
        torch._foreach_lerp_(self._means, self._parameters, max(1 / _STEPS_AVERAGED, 8 / (self._n_steps + 7)))
        for kept, latest in self._buffers:
            kept.copy_(latest)

    def _adam(self, gradients: list[Tensor], chosen: list[int], rate: float, weight_decay: float) -> None:
        parameters, own, first, second, counts = (
            [tensors[k] for k in chosen]
            for tensors in (self._parameters, gradients, self._first, self._second, self._counts)
        )
        usual: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
        decay: dict[str, Any] = {"weight_decay": weight_decay, "decoupled_weight_decay": True}
        adam(parameters, own, first, second, [], counts, fused=True, lr=rate, **decay, **usual)

    def _sgd(self, gradients: list[Tensor], epoch: int) -> None:
        norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
        clipped = [gradient * (_GRADIENT_NORM / norm).clamp(max=1) for gradient in gradients]
        rate = self._model.learning_rate * _DECAY ** (epoch // _EPOCHS_PER_DECAY)
        usual: dict[str, Any] = {"weight_decay": 0.0, "dampening": 0.0, "nesterov": False, "maximize": False}
        sgd(self._parameters, clipped, list(self._first), lr=rate, momentum=_MOMENTUM, **usual)
