"""A recurrent layer as both engines hold it: a convolution, and then linear attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cubinet import ops
from cubinet.ops._states import with_aligned_rows

# Arguments of both operators: the requests, their slots and their saves.
Requests = dict[str, Any]


@dataclass
class Layer:
    """`projections` are the inputs of the convolution, with their filters: one, or three."""

    projections: Sequence[tuple[Tensor, Tensor | None]]
    windows: Tensor  # [slots, rows, channels]
    states: Tensor
    key_heads: int
    gates: dict[str, Any]  # for linear_attention
    activation: str | None = "silu"

    def _convolve(self, inputs: Sequence[Tensor], requests: Requests) -> list[Tensor]:
        """The rows of a window beyond the filter's reach are for drafts."""
        windows, results = self.windows, []
        if "accepted" in requests:
            requests = requests | {"slots": requests["save_slots"][:, 0], "save_slots": None}
        elif windows.shape[1] > (rows := self.projections[0][0].shape[-1] - 1):
            windows = windows[:, :rows]
        parts = windows.split([x.shape[1] for x in inputs], 2) if len(inputs) > 1 else [windows]
        for x, (weights, bias), part in zip(inputs, self.projections, parts, strict=True):
            results.append(
                ops.causal_conv(
                    with_aligned_rows(x),
                    weights.flatten(1),
                    bias,
                    part,
                    activation=self.activation,
                    dependent_launch=True,
                    **requests,
                )
            )
        return results

    def run(
        self,
        inputs: Sequence[Tensor],
        a: Tensor,
        b: Tensor | None,
        requests: Requests,
        out: Tensor | None = None,
    ) -> Tensor:
        """Takes `[tokens, ...]`, and returns `[tokens, heads, head_dim_v]`."""
        _, heads, head_dim_v, head_dim = self.states.shape
        parts, is_mamba = self._convolve(inputs, requests), self.gates["rule"] == "mamba2"
        if len(parts) == 1:
            keys, values = self.key_heads * head_dim, heads * head_dim_v
            parts = list(
                parts[0].split([values, keys, keys] if is_mamba else [keys, keys, values], 1)
            )
        q, k, v = reversed(parts) if is_mamba else parts
        return ops.linear_attention(
            q.unflatten(1, (-1, head_dim)),
            k.unflatten(1, (-1, head_dim)),
            v.unflatten(1, (heads, head_dim_v)),
            a.reshape(len(a), heads, head_dim) if self.gates["rule"] == "kda" else a,
            b,
            self.states,
            out=None if out is None else out.view(len(out), heads, head_dim_v),
            dependent_launch=True,
            **self.gates,
            **requests,
        )


def delta_gates(rule: str, layer: Any, **others: Any) -> dict[str, Any]:
    a_log = layer.A_log.flatten()
    dt_bias = layer.dt_bias.view(len(a_log), -1) if rule == "kda" else layer.dt_bias
    return {"rule": rule, "a_log": a_log, "dt_bias": dt_bias, **others}


def mamba_gates(layer: Any) -> dict[str, Any]:
    return {
        "rule": "mamba2",
        "a_log": layer.A,
        "rates": True,
        "dt_bias": layer.dt_bias,
        "d": layer.D,
    }


def saves(slots: Tensor, after: Tensor) -> Requests:
    """One for each request, for a prefix cache."""
    return {"save_slots": slots.to(torch.int32)[:, None], "first_saves": after.to(torch.int32)}
