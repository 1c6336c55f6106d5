"""The drafter's optimizer: Muon, which on SmolLM2 learns more than Adam from the same tokens."""

import torch
from torch import Tensor

from megatron_fp4.model.drafter import DraftModel

# The peak learning rate is this over the hidden size, and lower for a drafter that came trained.
_RATE_TIMES_WIDTH, _FINE_TUNING_FACTOR, _WARMUP_STEPS = 2.0, 0.05, 8
_MOMENTUM, _WEIGHT_DECAY = 0.8, 0.1


class DrafterOptimizer:
    """Holds the FP32 master weights of `model`, and updates them.

    Muon takes only matrices, so a norm's gain is passed as a matrix of one row.

    state: what a checkpoint must hold. `master` and `momentum` are laid out as `model.flat`.
    """

    def __init__(self, model: DraftModel) -> None:
        self._model = model
        master = model.flat.float()
        momentum = torch.zeros_like(master)
        self.state = {"master": master, "momentum": momentum, "step": torch.tensor(0, device="cpu")}
        self._weights = self._matrices(master)
        self._muon = torch.optim.Muon(
            self._weights,
            momentum=_MOMENTUM,
            weight_decay=_WEIGHT_DECAY,
            adjust_lr_fn="match_rms_adamw",
        )
        for weight, buffer in zip(self._weights, self._matrices(momentum), strict=True):
            self._muon.state[weight] = {"momentum_buffer": buffer}

    def step(self, gradient: Tensor, remaining: float) -> None:
        """Apply `gradient`, which is FP32 and laid out as `model.flat`, and update the model.

        remaining: the share of this update's steps that are not yet done. The rate falls with it,
            so that the sampler gets weights that do not lean towards the last few batches.
        """
        model = self._model
        gradient /= gradient.norm().clamp(min=1e-20)  # No batch outweighs the others.
        rate = _RATE_TIMES_WIDTH / model.shape.hidden_size * remaining
        rate *= _FINE_TUNING_FACTOR if model.has_own_head else 1
        self.state["step"] += 1
        self._muon.param_groups[0]["lr"] = rate * min(int(self.state["step"]) / _WARMUP_STEPS, 1)
        for weight, view in zip(self._weights, self._matrices(gradient), strict=True):
            weight.grad = view
        try:
            self._muon.step()
        finally:
            self._muon.zero_grad()
            model.flat.copy_(self.state["master"])

    def _matrices(self, flat: Tensor) -> list[Tensor]:
        return [torch.atleast_2d(view) for _, view in self._model.views(flat)]
