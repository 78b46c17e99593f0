import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._description import Description, choose
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of
from cubinet.ops._rowwise import QUANTISED, count_rows, describe_rows, new_rows


def _describe(call: Description, options: Options) -> None:
    choose("format", options.format, QUANTISED)
    describe_rows(call, options)
    call.packed("zero_points", torch.int32, (None,))
    call.scalar("global_zero_point", torch.int32)


def _count(call: Description) -> None:
    *leading, k = call.tensors["x"].shape
    call.set(call.args, k=k)
    count_rows(call, leading, k)
    call.count(("zero_points",), call.args.m)


def quantize(
    x: Tensor,
    format: str = "e4m3",
    *,
    powers_of_two: bool = False,
    global_scale: Tensor | None = None,
    global_divides: bool = False,
    scale_layout: str = "linear",
    zero_points: Tensor | None = None,
    global_zero_point: Tensor | None = None,
    dependent_launch: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises activations for `gemm`.

    Args:
        x: `[..., k]` in fp16 or bf16. Its leading axes count as m rows.
        format: "e4m3", with a scale for each 128 channels; "nvfp4", with one for each 16; or
            "int8", with one for each row.
        powers_of_two: Rounds e4m3's scales up to powers of two (UE8M0).
        global_scale: NVFP4's fp32 scale of the whole tensor, or int8's static one.
        global_divides: That scale divides, as in compressed-tensors.
        scale_layout: Of NVFP4's scales: "linear", "8x4" or "128x4".
        zero_points: int32 `[m]`, which is written. It makes int8 asymmetric.
        global_zero_point: With that and a static scale, the static zero point, in int32.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The values and their scales. The scales are fp32 `[m, k / 128]` for e4m3, and `[m]` for
        int8. For NVFP4 a byte holds two values, and the scales are e4m3: `[m, k / 16]`, or flat in
        a tiled layout.
    """
    out, scales = _OPERATOR.run(
        (x, global_scale, zero_points, global_zero_point, NEW, NEW),
        (format, powers_of_two, global_divides, scale_layout, dependent_launch),
        lambda: new_rows(x, x.shape[-1], format or "e4m3", scale_layout),
    )
    return out, scales


_OPERATOR = Operator(
    "quantize",
    capi.QuantizeArgs,
    parameters_of(quantize) | {"out": Tensor, "scales": Tensor},
    "zero_points out scales",
    _describe,
    Counts(rows="x zero_points out", loose="scales", fill=_count),
)
