from typing import Any

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import ACTIVATIONS, FLOATS, SIXTEEN_BITS, Description, choose
from cubinet.ops._experts import Experts, describe_experts, options_of, take_apart
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of
from cubinet.ops._rowwise import describe_matrix


def _describe_gate(call: Description) -> None:
    if not call.has("gate"):
        return call.forbid("gate_scales gate_bias", "gate is None")
    for suffix in ("", "_scales", "_bias"):
        name, up = f"gate{suffix}", call.tensors.get(f"up{suffix}")
        if up is None:
            call.forbid(name, f"up{suffix} is None")
            continue
        own = call.check(name, up.dtype, shape=up.shape)
        axes = zip(up.shape, up.stride(), own.stride(), strict=True)
        if any(extent > 1 and wanted != found for extent, wanted, found in axes):
            raise ValueError(f"{name} has strides {own.stride()}, but up{suffix} {up.stride()}")
        call.point(name, call.args, name)


def _describe(call: Description, options: Options) -> None:
    args, x = call.args, call.check("x", shape=(None, None))
    args.dtype, args.weight_dtype = call.dtype("x", SIXTEEN_BITS), call.dtype("weights", FLOATS)
    args.flags = (
        call.dtype("ids", {torch.int32: 0, torch.int64: capi.MOE_INT64_IDS})
        | bool(options.weights_input) * capi.MOE_WEIGHTS_INPUT
        | bool(options.batch_invariant) * capi.MOE_BATCH_INVARIANT
    )
    experts, intermediate, hidden = describe_experts(call, options, "up", x.dtype)
    down = describe_experts(call, options, "down", x.dtype)
    if down != (experts, hidden, intermediate):
        raise ValueError(
            f"down has shape {list(down)}; it must be {[experts, hidden, intermediate]}"
        )
    _describe_gate(call)
    top_k = call.check("ids", shape=(None, None)).shape[1]
    call.set(args, experts=experts, hidden=hidden, intermediate=intermediate, top_k=top_k)
    for name in ("ids", "weights"):
        call.packed(name, call.tensors[name].dtype, (None, top_k))
    for name in filter(call.has, ("x", "addend", "out")):
        call.check(name, shape=(None, hidden))
        describe_matrix(call, name)
    if call.has("expert_map"):
        call.packed("expert_map", torch.int32, (None,))
        call.set(args, global_experts=len(call.tensors["expert_map"]))
    args.activation = choose("activation", options.activation, ACTIVATIONS)
    call.set(args, gate_limit=options.gate_limit, up_limit=options.up_limit)


def _count(call: Description) -> None:
    call.set(call.args, m=len(call.tensors["x"]))
    call.count(("ids", "weights", "addend", "out"), call.args.m)
    call.is_empty = call.args.m == 0


def unfuse(gate_up: Tensor, bias: Tensor | None, is_interleaved: bool) -> dict[str, Any]:
    """`moe`'s arguments for the experts' fused gates and ups, and their bias."""

    def split(both: Tensor) -> tuple[Tensor, ...]:
        return (both[:, ::2], both[:, 1::2]) if is_interleaved else tuple(both.chunk(2, 1))

    biases = (None, None) if bias is None else [half.contiguous() for half in split(bias)]
    return dict(
        zip(("gate", "up", "gate_bias", "up_bias"), (*split(gate_up), *biases), strict=True)
    )


def moe(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: Experts | None,
    up: Experts,
    down: Experts,
    *,
    gate_scales: Tensor | None = None,
    up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    addend: Tensor | None = None,
    out: Tensor | None = None,
    activation: str | None = "silu",
    gate_limit: float = 0.0,
    up_limit: float = 0.0,
    weights_input: bool = False,
    batch_invariant: bool = False,
    dependent_launch: bool = False,
) -> Tensor:
    """The experts of a mixture: the weighted sum of `down(activation(gate(x), up(x)))`.

    Args:
        x: `[m, hidden]` in fp16 or bf16.
        ids: `[m, top_k]` in int32 or int64. One that names no local expert adds nothing.
        weights: `[m, top_k]` in fp16, bf16 or fp32.
        gate: Laid out as `up` is, such as the other half of one tensor; or None for no gate.
        up: `[experts, intermediate, hidden]` in x's dtype or e4m3, or from `PackedWeights.stack`.
        down: The same, of `[experts, hidden, intermediate]`.
        gate_scales: Laid out as `up_scales` is.
        up_scales: For e4m3, each expert's fp32 scales: of 128 x 128 blocks, of rows, or one.
        down_scales: The same.
        gate_bias: Laid out as `up_bias` is.
        up_bias: `[experts, intermediate]`.
        down_bias: `[experts, hidden]`.
        expert_map: int32, from each id to a local expert or -1.
        addend: `[m, hidden]`, such as the result of a shared expert.
        out: Where to write the result. It may be `x` or `addend`.
        activation: Any of `activation`'s.
        gate_limit: As for `activation`.
        up_limit: The same.
        weights_input: The weights multiply `x` and not the experts' results, as in Llama 4.
        batch_invariant: A token's bits do not depend on the other tokens.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The result, `[m, hidden]`.
    """
    (ups, of_up), (downs, of_down) = take_apart("up", up), take_apart("down", down)
    gates, of_gate = (None, of_up) if gate is None else take_apart("gate", gate)
    if of_gate != of_up:
        raise ValueError("gate must have the shape and the packing of up")
    new = _OPERATOR.run(
        (x, ids, weights, gates, ups, downs, gate_scales, up_scales, down_scales, gate_bias,
         up_bias, down_bias, expert_map, addend, NEW if out is None else out),
        (activation, gate_limit, up_limit, weights_input, batch_invariant, dependent_launch,
         *of_up, *of_down),
        lambda: {"out": (x.shape, x.dtype)},
    )  # fmt: skip
    return forward_only(new[0] if out is None else out, x, weights, gates, ups, downs, addend)


_OPERATOR = Operator(
    "moe",
    capi.MoeArgs,
    parameters_of(moe) | options_of("up") | options_of("down"),
    "out",
    _describe,
    Counts(rows="x ids weights addend out", fill=_count),
)
