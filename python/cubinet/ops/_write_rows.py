import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._description import SIXTEEN_BITS, Description
from cubinet.ops._lists import row_format_of
from cubinet.ops._operator import Counts, Operator, Options, parameters_of

_ROPE_CHANNELS = 64


def _describe(call: Description, options: Options) -> None:
    args, cache = call.args, call.require("cache")
    args.dtype = call.dtype("x", SIXTEEN_BITS)
    args.row_format, channels = row_format_of(call, "cache")
    args.flags = bool(options.powers_of_two) * capi.WRITE_ROWS_POWERS_OF_TWO | call.dtype(
        "slots", {torch.int32: 0, torch.int64: capi.WRITE_ROWS_INT64_SLOTS}
    )
    call.set(args, page_size=cache.shape[1], page_stride=cache.stride(0))
    call.point("cache", args, "cache")
    call.packed("slots", call.tensors["slots"].dtype, (None,))
    rope = _ROPE_CHANNELS * call.has("x_rope")
    for name, width in (("x", channels - rope), ("x_rope", rope)):
        if call.has(name):
            call.check(name, call.tensors["x"].dtype, shape=(None, width))
            call.set(args, **{f"{name}_stride": call.strides(name, 1)[0]})
            call.point(name, args, name)


def _count(call: Description) -> None:
    call.set(call.args, m=len(call.tensors["x"]), page_count=len(call.tensors["cache"]))
    call.count(("x_rope", "slots"), call.args.m)
    call.is_empty = call.args.m == 0


def write_rows(
    x: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    x_rope: Tensor | None = None,
    powers_of_two: bool = False,
    dependent_launch: bool = False,
) -> None:
    """Quantises keys into an FP8 cache of sparse attention, whose rows have their own scales.

    Args:
        x: `[tokens, channels]` in fp16 or bf16, after their norm and RoPE.
        cache: uint8 `[pages, page_size, bytes]`, perhaps with an axis of one head before the last.
            The bytes give the format: 656, 584 or 528 for attention, and 132 for the indexer.
        slots: int32 or int64 `[tokens]`, each `page * page_size + token`. One outside the cache
            stores nothing.
        x_rope: `[tokens, 64]`, the channels that stay in bf16, if `x` lacks them.
        powers_of_two: Rounds fp32 scales up to such, as `scale_fmt: ue8m0` asks.
        dependent_launch: The call may start under the stream's previous kernel (PDL).
    """
    _OPERATOR.run((x, cache, slots, x_rope), (powers_of_two, dependent_launch), dict)


_OPERATOR = Operator(
    "write_rows",
    capi.WriteRowsArgs,
    parameters_of(write_rows),
    "cache",
    _describe,
    Counts(rows="x cache slots x_rope", fill=_count),
)
