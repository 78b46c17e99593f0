import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import SIXTEEN_BITS, Description, ceil_div, choose
from cubinet.ops._experts import Experts, describe_experts, options_of, take_apart
from cubinet.ops._operator import Counts, Operator, Options, parameters_of

_GROUPINGS = {
    "row_experts": capi.GROUPING_ROW_EXPERTS,
    "ends": capi.GROUPING_ENDS,
    "masked": capi.GROUPING_MASKED,
}


def _describe(call: Description, options: Options) -> None:
    args, dtype = call.args, call.require("out").dtype
    args.dtype = call.dtype("out", SIXTEEN_BITS)
    args.x_dtype = call.dtype("x", {dtype: args.dtype, torch.float8_e4m3fn: capi.E4M3})
    args.flags = bool(options.batch_invariant) * capi.GROUPED_GEMM_BATCH_INVARIANT
    args.grouping = choose("grouping", options.grouping, _GROUPINGS)
    experts, n, k = describe_experts(call, options, "w", dtype)
    call.set(args, experts=experts, n=n, k=k, alignment=options.alignment)
    call.set(args, expected_m=options.expected_m)
    call.packed("groups", call.check("groups", torch.int32).dtype, (None,))
    is_masked = args.grouping == capi.GROUPING_MASKED
    for name, field, width in (("x", "x", k), ("out", "y", n)):
        call.check(name, shape=(None, None, width) if is_masked else (None, width))
        *outer, stride = call.strides(name, 1 + is_masked)
        call.set(args, **{f"{field}_stride": stride, f"{field}_expert_stride": sum(outer)})
        call.point(name, args, field)
    if args.x_dtype == capi.E4M3:
        call.check("x_scales", torch.float32)
        call.point("x_scales", args.x_scales, "data")
    else:
        call.forbid("x_scales", "x is not quantised")


def _count(call: Description) -> None:
    args, rows = call.args, call.tensors["x"].shape[:-1]
    call.set(args, m=rows[-1])
    call.check("out", shape=(*rows, args.n))
    call.count(("groups",), args.m if args.grouping == capi.GROUPING_ROW_EXPERTS else args.experts)
    if len(rows) == 2:
        call.count(("x",), args.experts)
    if call.has("x_scales"):
        scales = call.check("x_scales", shape=(*rows, ceil_div(args.k, 128)))
        *outer, args.x_scales.row_stride, args.x_scales.k_stride = scales.stride()
        args.x_scales_expert_stride = sum(outer)
    call.is_empty = args.m == 0


def grouped_gemm(
    x: Tensor,
    w: Experts,
    groups: Tensor,
    *,
    w_scales: Tensor | None = None,
    w_bias: Tensor | None = None,
    x_scales: Tensor | None = None,
    out: Tensor | None = None,
    grouping: str = "row_experts",
    alignment: int = 0,
    expected_m: int = 0,
    batch_invariant: bool = False,
    dependent_launch: bool = False,
) -> Tensor:
    """Multiplies each row by the weights of its expert.

    Args:
        x: `[m, k]`, or if masked `[experts, m, k]`; in fp16, bf16 or, with such weights, e4m3.
        w: `[experts, n, k]` in the result's dtype or e4m3, or from `PackedWeights.stack`.
        groups: int32, which `grouping` explains.
        w_scales: For e4m3, each expert's fp32 scales: of 128 x 128 blocks, of rows, or one.
        w_bias: `[experts, n]`.
        x_scales: For an `x` of e4m3, fp32 for each 128 columns of each row, with any strides.
        out: Where to write the result. Its rows that have no expert stay as they are. Without it
            they are zeros, and an `x` of e4m3 gives bf16.
        grouping: "row_experts": `groups` has each row's expert, or -1. "ends": it has the row after
            each expert's last. "masked": it has the rows that each expert uses.
        alignment: With ends, each expert starts at a multiple of it; 0 for 128.
        expected_m: If masked, the usual count, which only helps to choose a kernel.
        batch_invariant: A row's bits do not depend on the other rows.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The result, in the shape of `x` with n columns.
    """
    data, of_w = take_apart("w", w)
    if out is None:
        dtype = x.dtype if x.dtype in SIXTEEN_BITS else torch.bfloat16
        out = x.new_zeros((*x.shape[:-1], of_w[2]), dtype=dtype)
    _OPERATOR.run(
        (x, data, groups, w_scales, w_bias, x_scales, out),
        (grouping, alignment, expected_m, batch_invariant, dependent_launch, *of_w),
        dict,
    )
    return forward_only(out, x, data, w_bias)


_OPERATOR = Operator(
    "grouped_gemm",
    capi.GroupedGemmArgs,
    parameters_of(grouped_gemm) | options_of("w"),
    "out",
    _describe,
    Counts(rows="x groups out", loose="x_scales", fill=_count),
)
