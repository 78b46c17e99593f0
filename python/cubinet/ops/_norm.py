import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import FLOATS, Description, choose
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of
from cubinet.ops._rowwise import count_rows, describe_matrix, describe_rows, new_rows

_GATES = {"silu": 0, "sigmoid": capi.NORM_SIGMOID_GATE}


def _describe(call: Description, options: Options) -> None:
    args = call.args
    describe_rows(call, options)
    describe_matrix(call, "residual")
    describe_matrix(call, "gate")
    describe_matrix(call, "sum_out", "sum")
    call.set(args, epsilon=options.epsilon, group_size=options.group_size)
    args.flags |= (
        bool(options.center) * capi.NORM_CENTER
        | bool(options.offset) * capi.NORM_OFFSET
        | bool(options.round_first) * capi.NORM_ROUND_FIRST
        | bool(options.gate_first) * capi.NORM_GATE_FIRST
        | choose("gate_activation", options.gate_activation, _GATES)
    )
    if call.has("weights") or call.has("bias"):
        weights = call.check("weights", call.tensors["x"].dtype, torch.float32, shape=(None,))
        args.weight_dtype = FLOATS[weights.dtype]
        args.flags |= (len(weights) == options.group_size) * capi.NORM_SHARED_WEIGHTS
        call.packed("weights", weights.dtype, weights.shape)
        call.packed("bias", weights.dtype, weights.shape)


def _count(call: Description) -> None:
    *leading, n = shape = call.tensors["x"].shape
    call.set(call.args, n=n)
    count_rows(call, leading, n)
    for name in ("residual", "gate", "sum_out"):
        if call.has(name):
            call.check(name, shape=shape)
    if call.has("weights") and not call.args.flags & capi.NORM_SHARED_WEIGHTS:
        call.check("weights", shape=(n,))


def norm(
    x: Tensor,
    weights: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-6,
    group_size: int = 0,
    center: bool = False,
    offset: bool = False,
    round_first: bool = False,
    residual: Tensor | None = None,
    sum_out: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    gate_first: bool = False,
    format: str | None = None,
    powers_of_two: bool = False,
    global_scale: Tensor | None = None,
    global_divides: bool = False,
    scale_layout: str = "linear",
    out: Tensor | None = None,
    dependent_launch: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """RMSNorm: `weights * x / sqrt(mean(x * x) + epsilon) + bias`, over the last axis.

    Args:
        x: `[..., n]` in fp16 or bf16.
        weights: `[n]`, or `[group_size]` for every group, of x's dtype or fp32.
        bias: Like `weights`.
        epsilon: Added to the mean of the squares.
        group_size: The adjacent columns that are normalised together, such as a head; 0 for all.
        center: Takes the mean from x first, which makes it LayerNorm.
        offset: The factors are `1 + weights`, as in Gemma.
        round_first: Rounds before the weights and before a gate, as Llama does in transformers.
        residual: Like `x`. Their sum, rounded, is normalised.
        sum_out: Receives that sum. It may be `residual` or `x`.
        gate: Like `x`. Its activation multiplies the result.
        gate_activation: "silu" or "sigmoid".
        gate_first: It multiplies x instead, as in Mamba-2.
        format: None, or "e4m3" or "nvfp4" to quantise the result too.
        powers_of_two: As for `quantize`.
        global_scale: The same.
        global_divides: The same.
        scale_layout: The same.
        out: Where to write the result.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The result or, with a `format`, what `quantize` would return for it.
    """
    new = _OPERATOR.run(
        (x, weights, bias, residual, sum_out, gate, global_scale, NEW if out is None else out,
         None if format is None else NEW),
        (epsilon, group_size, center, offset, round_first, gate_activation, gate_first, format,
         powers_of_two, global_divides, scale_layout, dependent_launch),
        lambda: new_rows(x, x.shape[-1], format, scale_layout),
    )  # fmt: skip
    out = new[0] if out is None else out
    return forward_only(out, x, weights, bias, residual, gate) if format is None else (out, new[-1])


_OPERATOR = Operator(
    "norm",
    capi.NormArgs,
    parameters_of(norm) | {"scales": Tensor},
    "sum_out out scales",
    _describe,
    Counts(rows="x residual sum_out gate out", loose="scales", fill=_count),
)
