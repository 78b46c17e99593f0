"""Whether the library serves a layer. Its own matching says so."""

from ctypes import byref

import torch

from cubinet import capi
from cubinet.ops._description import SIXTEEN_BITS


def attention_refusal(
    sm: int,
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
    head_dim: int,
    head_dim_v: int,
    is_latent: bool = False,
) -> str | None:
    """Why decode, prefill or the cache write has no kernel, or None."""
    formats = {**SIXTEEN_BITS, torch.float8_e4m3fn: capi.E4M3}
    if dtype not in SIXTEEN_BITS:
        return f"the model's dtype is {dtype}; accepted: float16, bfloat16"
    if kv_dtype not in formats:
        return f"the KV cache has {kv_dtype}; accepted: the model's dtype, fp8_e4m3"
    layer = {
        "dtype": formats[dtype],
        "kv_dtype": formats[kv_dtype],
        "kv_heads": 1,
        "head_dim": head_dim,
        "head_dim_v": head_dim_v,
        "page_size": 16,
        "batch": 1,
        "max_kv_len": 1024,
    }
    library, device, plan = capi.library, capi.sized(capi.Device), capi.sized(capi.Plan)
    try:
        capi.check(library.cubinet_device_model(sm, byref(device)))
        for queries in (1, 1024):
            flags = is_latent * capi.ATTENTION_LATENT
            args = capi.sized(
                capi.AttentionArgs, flags=flags, q_heads=1, max_q_len=queries, **layer
            )
            capi.check(library.cubinet_attention_match(byref(args), byref(device), byref(plan)))
        args = capi.sized(capi.CacheWriteArgs, flags=is_latent * capi.CACHE_WRITE_LATENT, **layer)
        capi.check(library.cubinet_cache_write_match(byref(args), byref(device), byref(plan)))
    except capi.Error as error:
        return str(error)
    return None


def refuse(subject: str, reason: str, other_part: str) -> ValueError:
    return ValueError(
        f"cubinet does not serve {subject}: {reason}. With CUBINET_PLUGIN={other_part}, the "
        "engine's own kernels do."
    )
