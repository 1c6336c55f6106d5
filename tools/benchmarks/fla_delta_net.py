"""The delta-net's baseline: flash-linear-attention's kernels, as its own layer calls them."""

from functools import partial

import torch
from torch import Tensor

from megatron_fp4.errors import UserError

try:
    from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
except ImportError as error:
    raise UserError(
        f"The baseline is missing ({error}). Run: pip install 'fla-core~=0.6.2'"
    ) from error


class FLADeltaNet:
    """Our layer's inputs and weights, copied beforehand into the layouts that FLA reads."""

    def __init__(self, x: Tensor, logits: Tensor, z: Tensor, weights: tuple[Tensor, ...]) -> None:
        taps, log_rate, bias, gain = weights
        self.leaves: list[Tensor] = []
        self._inputs = [self._leaf(part.flatten(1)) for part in x.tensor_split((1, 2), 2)]
        by_head = taps.view(*x.shape[1:], -1)
        self._taps = [self._leaf(part.flatten(0, 2)) for part in by_head.tensor_split((1, 2), 1)]
        self._b, self._a = map(self._leaf, logits.unbind(2))
        self._z, self._gain = self._leaf(z), self._leaf(gain)
        self._options = {
            "A_log": self._leaf(log_rate.float()),
            "dt_bias": self._leaf(bias.float()),
            "use_qk_l2norm_in_kernel": True,
            "use_gate_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
            "state_v_first": True,
        }

    def sequence(self) -> Tensor:
        """Run all tokens as one sequence, and return the output [tokens, value heads, D]."""
        qkv = [
            causal_conv1d(x[None], taps, activation="silu")[0].unflatten(2, (-1, len(self._gain)))
            for x, taps in zip(self._inputs, self._taps, strict=True)
        ]
        heads, _ = chunk_gated_delta_rule(
            *qkv, g=self._a[None], beta=self._b[None], **self._options
        )
        return rms_norm_gated(heads[0], self._z, self._gain, None, eps=1e-6)

    def decoder(self) -> partial[Tensor]:
        """Return a decode step with each token as its own request, starting from zero states."""
        batch, heads, dim = self._z.shape
        windows = [taps.new_zeros(batch, *taps.shape) for taps in self._taps]
        state = self._z.new_zeros(batch, heads, dim, dim, dtype=torch.float32)
        return partial(self._step, windows, state)

    @torch.no_grad()
    def _step(self, windows: list[Tensor], state: Tensor) -> Tensor:
        rows = (
            causal_conv1d_update(x, window, weight=taps, activation="silu")[0]
            for x, window, taps in zip(self._inputs, windows, self._taps, strict=True)
        )
        heads, _ = fused_recurrent_gated_delta_rule(
            *(part.view(len(part), 1, -1, len(self._gain)) for part in rows),
            g=self._a[:, None],
            beta=self._b[:, None],
            initial_state=state,
            output_final_state=True,
            **self._options,
        )
        return rms_norm_gated(heads[:, 0], self._z, self._gain, None, eps=1e-6)

    def _leaf(self, tensor: Tensor) -> Tensor:
        self.leaves.append(tensor.detach().contiguous().requires_grad_())
        return self.leaves[-1]
