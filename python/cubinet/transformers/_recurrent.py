"""Recurrent layers. transformers has no registry for them: a layer calls functions of its module.

Rebinding those would change every model of the process. So a layer gets a subclass, whose forward
is the same code and finds our functions under their names.
"""

import math
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

from cubinet.ops import causal_conv, linear_attention
from cubinet.ops._states import with_aligned_rows


def _packing(named: dict[str, Any], has_state: bool) -> Tensor | None:
    """The offsets of sequences that are packed into one row."""
    offsets = named.get("cu_seqlens", named.get("cu_seq_lens_q"))
    if offsets is None and named.get("seq_idx") is not None:
        raise NotImplementedError("packed sequences need cu_seq_lens_q beside seq_idx")
    if offsets is not None and has_state:
        raise NotImplementedError("packed sequences cannot go on from a cached state")
    return None if offsets is None else offsets.int()


def _rows(x: Tensor) -> Tensor:
    """Of `[batch, length, ...]`, whose first two axes must flatten."""
    return with_aligned_rows(x.flatten(0, 1)).unflatten(0, x.shape[:2])


def _convolve(
    hidden_states: Tensor,
    conv_state: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **named: Any,
) -> Tensor:
    states = None if conv_state is None else conv_state.mT
    offsets = _packing(named, states is not None)
    x = _rows(hidden_states.mT)
    return causal_conv(x, weight, bias, states, q_offsets=offsets, activation=activation).mT


def _convolve_from_zero(hidden_states: Tensor, *others: Any, **named: Any) -> Tensor:
    return _convolve(hidden_states, None, *others, **named)


def _scan(
    inputs: tuple[Tensor, Tensor, Tensor],
    a: Tensor,
    b: Tensor | None,
    start: Tensor | None,
    named: dict[str, Any],
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Also returns the last state of each row, as `[batch, heads, head_dim_v, head_dim]`."""
    q, k, v = (_rows(x.to(inputs[2].dtype)) for x in inputs)
    offsets = _packing(named, start is not None)
    count = len(q) if offsets is None else len(offsets) - 1
    states = q.new_empty((count, *v.shape[2:], q.shape[-1]), dtype=torch.float32)
    if start is not None:
        states.copy_(start)
    b = None if b is None else b.contiguous()
    out = linear_attention(
        q, k, v, a.contiguous(), b, states, q_offsets=offsets, from_zero=start is None, **options
    )
    return out, states[-len(q) :]


def _delta_rule(
    rule: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **named: Any,
) -> tuple[Tensor, Tensor | None]:
    start = None if initial_state is None else initial_state.mT
    options = {"rule": rule, "normalize": use_qk_l2norm_in_kernel, "b_is_beta": True}
    out, states = _scan((query, key, value), g, beta, start, named, **options)
    return out, states.mT if output_final_state else None


def _mamba_gates(
    rates: Tensor, d: Tensor | None, dt_bias: Tensor | None, dt_softplus: bool, z: Tensor | None
) -> dict[str, Any]:
    """In a decode step, transformers repeats each along the state's axes."""
    if z is not None or not dt_softplus:
        raise NotImplementedError("cubinet's Mamba-2 always has the softplus, and takes no z")
    given = {"a_log": rates, "d": d, "dt_bias": dt_bias}
    vectors = {name: x[(..., *[0] * (x.dim() - 1))] for name, x in given.items() if x is not None}
    return {"rule": "mamba2", "rates": True, **vectors}


def _mamba_scan(
    hidden_states: Tensor,
    dt: Tensor,
    rates: Tensor,
    keys: Tensor,
    queries: Tensor,
    *,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    z: Tensor | None = None,
    **named: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    options = _mamba_gates(rates, named.get("D"), dt_bias, dt_softplus, z)
    options |= {"delta_min": float(dt_limit[0]), "delta_max": float(dt_limit[1])}
    result = _scan((queries, keys, hidden_states), dt, None, initial_states, named, **options)
    return result if return_final_states else result[0]


def _mamba_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    rates: Tensor,
    keys: Tensor,
    queries: Tensor,
    d: Tensor | None = None,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor:
    q, k, v = map(with_aligned_rows, (queries, keys, hidden_states))
    gates = _mamba_gates(rates, d, dt_bias, dt_softplus, z)
    return linear_attention(q, k, v, dt[..., 0], None, state, **gates)


_RECURRENCES = {
    "torch_chunk_gated_delta_rule": partial(_delta_rule, "gdn"),
    "torch_recurrent_gated_delta_rule": partial(_delta_rule, "gdn"),
    "chunk_kimi_delta_attention": partial(_delta_rule, "kda"),
    "recurrent_kimi_delta_attention": partial(_delta_rule, "kda"),
    "mamba2_chunk_scan": _mamba_scan,
    "mamba2_selective_state_update": _mamba_step,
}
_CONVOLUTIONS = {"causal_conv1d_fn": _convolve_from_zero, "causal_conv1d_update": _convolve}


def _rebound(function: Any) -> Any:
    """None unless it calls a recurrence. A decorator's wrapper holds it in its closure."""
    names, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        if (ours := _rebound(inner)) is None:
            return None
        cells = tuple(CellType(ours) if cell.cell_contents is inner else cell for cell in cells)
    elif _RECURRENCES.keys().isdisjoint(function.__code__.co_names):
        return None
    else:
        names = names | _RECURRENCES | _CONVOLUTIONS
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@cache
def _served(kind: type) -> type:
    forward = vars(kind).get("forward")
    ours = _rebound(forward) if isinstance(forward, FunctionType) else None
    return type(kind.__name__, (kind,), {"forward": ours, "_stock": kind}) if ours else kind


def switch_recurrent_layers(model: torch.nn.Module, to_cubinet: bool) -> None:
    for module in model.modules():
        stock: Any = getattr(type(module), "_stock", type(module))
        module.__class__ = _served(stock) if to_cubinet else stock
