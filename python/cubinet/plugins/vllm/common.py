"""What the back ends for dense attention and for MLA share."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import MultipleOf

from cubinet.plugins.support import attention_refusal

_CACHE_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
}


def holds_e4m3(kv_cache_dtype: str) -> bool:
    return _CACHE_DTYPES.get(kv_cache_dtype) is torch.float8_e4m3fn


class Support:
    """Stands before vLLM's base class of back ends."""

    is_cubinet = True
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", *_CACHE_DTYPES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks the name up among its own

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]  # any would do, but vLLM gives sliding windows the smallest

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # supports_combination decides

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: Any,
    ) -> str | None:
        if (kv_cache_dtype or "auto") not in cls.supported_kv_cache_dtypes:
            accepted = ", ".join(cls.supported_kv_cache_dtypes)
            return f"the KV cache has {kv_cache_dtype}; accepted: {accepted}"
        kv_dtype = _CACHE_DTYPES.get(kv_cache_dtype or "auto", dtype)
        sm = device_capability.to_int()
        return attention_refusal(sm, dtype, kv_dtype, head_size, head_size, use_mla)
