"""From FlashAttention's arguments to those of `attention`, for all its functions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cubinet.masks import mixed_causal_options, window_options
from cubinet.ops import attention
from cubinet.ops._attention import UNLIMITED, takes_split_queries
from cubinet.ops._operator import device_facts

E4M3 = torch.float8_e4m3fn


@dataclass
class Keywords:
    """Those that every function takes; docs/python.md has their meanings."""

    qv: Tensor | None = None
    q_v: Tensor | None = None
    out: Tensor | None = None
    output_scale: Tensor | None = None
    s_aux: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    attention_chunk: int = 0
    dynamic_causal: Tensor | None = None
    num_splits: int = 0
    sm_margin: int = 0

    # Hints to FlashAttention's own kernels, which never change a result.
    fa_version: int | None = None
    pack_gqa: bool | None = None
    scheduler_metadata: object = None

    # Served only with these values.
    mask_mod: None = None
    aux_tensors: None = None
    cp_world_size: int = 1
    cp_rank: int = 0
    cp_tot_seqused_k: None = None


def mask_options(
    more: Keywords,
    causal: bool,
    window_size: Any,
    alibi_slopes: Tensor | None,
    dropout_p: float = 0.0,
) -> dict[str, Any]:
    """It also makes the refusals, so that they come before any launch."""
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}; there is no dropout")
    for name in ("mask_mod", "aux_tensors", "cp_tot_seqused_k"):
        if getattr(more, name) is not None:
            raise NotImplementedError(f"{name} is given, which no kernel serves")
    if (more.cp_world_size, more.cp_rank) != (1, 0):
        raise NotImplementedError("cp_world_size and cp_rank must be 1 and 0")
    left, right = (-1, -1) if window_size is None else map(int, window_size)
    if more.dynamic_causal is not None:
        if more.attention_chunk:
            raise NotImplementedError("dynamic_causal and attention_chunk do not go together")
        options = mixed_causal_options(more.dynamic_causal, left, right)
    else:
        right = 0 if causal else right
        options = window_options(left, right)
    if more.attention_chunk:
        options = {"lookahead": UNLIMITED} | options
        options |= {"chunk": int(more.attention_chunk), "chunks_from_first_key": True}
    if alibi_slopes is not None:
        options |= {"alibi_slopes": alibi_slopes, "symmetric_alibi": right != 0}
    return options


def either_table(block_table: Tensor | None, page_table: Tensor | None) -> Tensor | None:
    if block_table is not None and page_table is not None:
        raise ValueError("block_table and page_table are two names for one argument; give one")
    return page_table if block_table is None else block_table


def as_rows(tensor: Tensor) -> Tensor:
    """With one axis of tokens. It copies only what has no such view."""
    return tensor.flatten(0, -3)


def aligned(tensor: Tensor, multiple: int) -> Tensor:
    """The tensor itself if kernels can read it, and else a copy with zeros after its channels."""
    spare = -tensor.shape[-1] % multiple
    steps = (
        step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1
    )
    if not spare and tensor.stride(-1) == 1 and not any(step % multiple for step in steps):
        return tensor
    wider = tensor.new_zeros((*tensor.shape[:-1], tensor.shape[-1] + spare))
    wider[..., : tensor.shape[-1]] = tensor
    return wider


def channel_multiple(cache: Tensor) -> int:
    return 16 // int(cache.element_size())


def _product(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first * second


def _scale_options(q: Tensor, k: Tensor, more: Keywords) -> dict[str, Any]:
    """As in FlashAttention, a descale belongs to a tensor of e4m3."""
    q_descale = more.q_descale if q.dtype == E4M3 else None
    k_descale, v_descale = (more.k_descale, more.v_descale) if k.dtype == E4M3 else (None, None)
    inverse = None if more.output_scale is None else more.output_scale.reciprocal()
    return {"q_scales": _product(q_descale, k_descale), "out_scale": _product(v_descale, inverse)}


def _follows(k: Tensor, v: Tensor) -> bool:
    """Whether each row of k lies right after that of v, as in an MLA cache."""
    return (
        not torch.compiler.is_compiling()
        and k.shape[-2] == 1
        and k.stride() == v.stride()
        and k.data_ptr() == v.data_ptr() + v.shape[-1] * v.element_size()
        and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    )


def _operands(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> dict[str, Any]:
    """With qv, the scores are q k' + qv v'."""
    multiple, width = channel_multiple(k), v.shape[-1]
    if qv is not None:
        qv = qv.reshape(*q.shape[:-1], -1)
        if takes_split_queries(width + k.shape[-1], width) and _follows(k, v):
            rows = v.as_strided((*v.shape[:-1], width + k.shape[-1]), v.stride())
            return {"q": qv, "q_rope": q, "k": rows, "v": None, "head_dim_v": width}
        q, k = torch.cat([qv, q], -1), torch.cat([v, k], -1)
    return {"q": aligned(q, multiple), "k": aligned(k, multiple), "v": aligned(v, multiple)}


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    more: Keywords,
    shape: torch.Size,
    softmax_scale: float | None,
    softcap: float,
    return_lse: bool,
    *,
    given_q: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes rows of q, and gives the result its caller's `shape`. The lse has its heads first.

    `given_q` is the caller's tensor, if q has been made from it.
    """
    qv = more.q_v if more.qv is None else more.qv
    width = v.shape[-1]
    if qv is not None and k.dtype == E4M3:
        raise NotImplementedError("qv is given, which no kernel serves with descales")
    if softmax_scale is None:
        softmax_scale = (shape[-1] + (0 if qv is None else width)) ** -0.5
    if more.sm_margin:
        options["sm_budget"] = max(device_facts(q.device.index or 0).sm_count - more.sm_margin, 1)
    in_place = more.out is not None and width % channel_multiple(v) == 0
    result: Any = attention(
        **_operands(q, k, v, qv),
        **_scale_options(q if given_q is None else given_q, k, more),
        **options,
        out=more.out.view(*q.shape[:-1], width) if more.out is not None and in_place else None,
        softmax_scale=softmax_scale,
        soft_cap=max(softcap, 0.0),
        sinks=more.s_aux,
        batch_invariant=more.num_splits == 1,
        return_lse=return_lse,
    )
    out, lse = result if return_lse else (result, None)
    out = out[..., :width].unflatten(0, shape[:-2])
    if more.out is not None and not in_place:
        out = more.out.copy_(out)
    if lse is not None:  # FlashAttention gives plus infinity for a query that sees no key
        lse = lse.masked_fill(lse.isneginf(), torch.inf).unflatten(0, shape[:-2])
        lse = lse.transpose(-1, -2).contiguous()
    return out, lse
