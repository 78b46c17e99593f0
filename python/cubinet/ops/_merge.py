import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import SIXTEEN_BITS, Description
from cubinet.ops._operator import NEW, Operator, Options

_PARTS = range(capi.MERGE_MAX_PARTS)


class _ArgsWithParts(capi.MergeArgs):
    _fields_ = [("own_parts", capi.Partial * len(_PARTS))]


def _merge(words: Any, stream: int) -> int:
    parts = ctypes.addressof(words) + _ArgsWithParts.own_parts.offset
    words[capi.MergeArgs.parts.offset // 8] = parts
    return int(capi.library.cubinet_merge(words, stream))


def _describe(call: Description, options: Options) -> None:
    args = call.args
    args.size = ctypes.sizeof(capi.MergeArgs)
    args.flags = bool(options.lse_base2) * capi.MERGE_LSE_BASE2
    args.dtype = call.dtype("outs_0", SIXTEEN_BITS)
    args.part_count = sum(call.has(f"outs_{i}") for i in _PARTS)
    first = call.require("outs_0")
    call.check("outs_0", shape=(None,) * (4 if first.dim() == 4 else 3))
    call.set(
        args, q_count=math.prod(first.shape[:-2]), q_heads=first.shape[-2], head_dim=first.shape[-1]
    )
    parts = [(f"outs_{i}", f"lses_{i}", args.own_parts[i]) for i in range(args.part_count)]
    for out, lse, part in [*parts, ("out", "lse", args.result)]:
        call.check(out, first.dtype, shape=first.shape)
        call.check(lse, torch.float32, shape=first.shape[:-1])
        call.rows(out, part, "out")
        call.rows(lse, part, "lse", dense=False)


_OPERATOR = Operator(
    "merge",
    _ArgsWithParts,
    {f"{kind}_{i}": Tensor for kind in ("outs", "lses") for i in _PARTS}
    | {"out": Tensor, "lse": Tensor, "lse_base2": bool, "dependent_launch": bool},
    "out lse",
    _describe,
    function=_merge,
)


def merge(
    outs: Sequence[Tensor],
    lses: Sequence[Tensor],
    *,
    lse_base2: bool = False,
    out: Tensor | None = None,
    dependent_launch: bool = False,
) -> tuple[Tensor, Tensor]:
    """Merges the results of attention over disjoint keys, as cascade attention needs.

    Args:
        outs: Up to 16 results, each `[tokens, heads, D]` or `[batch, tokens, heads, D]`.
        lses: The fp32 log-sum-exp of each.
        lse_base2: These, and the one returned, are in base 2.
        out: Where to write the result. It may be one of `outs`.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The result and the lse over all the keys.
    """
    if not 1 <= len(outs) == len(lses) <= len(_PARTS):
        raise ValueError(f"outs and lses must have as many items each, from 1 to {len(_PARTS)}")
    absent = (None,) * (len(_PARTS) - len(outs))
    new = _OPERATOR.run(
        (*outs, *absent, *lses, *absent, NEW if out is None else out, NEW),
        (lse_base2, dependent_launch),
        lambda: {"out": (outs[0].shape, outs[0].dtype), "lse": (outs[0].shape[:-1], torch.float32)},
    )
    return forward_only(new[0] if out is None else out, *outs), new[-1]
