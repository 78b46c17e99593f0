"""The plug-in for vLLM: what it registers in each process. platform.py makes vLLM choose it."""

from typing import Any

DENSE_BACKEND = "cubinet.plugins.vllm.attention.Backend"
MLA_BACKEND = "cubinet.plugins.vllm.mla.Backend"
SPARSE_BACKEND = "cubinet.plugins.vllm.sparse.Backend"
SPARSE_MODELS = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel")
INDEXER_OP = "cubinet::vllm_indexer"
_MLA_PREFILL = "cubinet.plugins.vllm.mla.PrefillBackend"


def _check_attention_layer(parent: Any, name: str, layer: Any) -> None:
    """Some models name a back end themselves, and never ask the platform."""
    backend: Any = getattr(layer, "__dict__", {}).get("attn_backend")
    if hasattr(backend, "get_impl_cls") and not hasattr(backend, "is_cubinet"):
        from cubinet.plugins.support import refuse

        raise refuse(name, f"the model insists on {backend.get_name()}", "linear")


def _serve_sparse_models() -> None:
    from vllm import ModelRegistry
    from vllm.config import CompilationConfig

    # Like attention, the indexer reads the step, so it stays outside of piecewise graphs.
    CompilationConfig._attention_ops.append(INDEXER_OP)
    for name in SPARSE_MODELS:
        ModelRegistry.register_model(name, f"cubinet.plugins.vllm.indexer:{name}")


def register(parts: list[str]) -> None:
    import torch
    from vllm import envs
    from vllm.model_executor.layers import linear
    from vllm.v1.attention.backends.mla.prefill import registry as prefill
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from cubinet.plugins.linear import serve_linear_layers

    if "attention" in parts:
        register_backend(AttentionBackendEnum.CUSTOM, DENSE_BACKEND)
        prefill.register_mla_prefill_backend(prefill.MLAPrefillBackendEnum.CUSTOM, _MLA_PREFILL)
        torch.nn.modules.module.register_module_module_registration_hook(_check_attention_layer)
        _serve_sparse_models()
    if "experts" in parts:
        from cubinet.plugins.vllm.experts import serve_experts

        serve_experts()
    if "recurrent" in parts:
        from cubinet.plugins.vllm.recurrent import serve_recurrent_layers

        serve_recurrent_layers()
    if "linear" in parts:
        from cubinet.plugins.vllm.dense import serve_dense_layers

        serve_dense_layers()
        serve_linear_layers(
            linear.LinearBase,
            linear.LinearMethodBase,
            linear.UnquantizedLinearMethod,
            lambda: envs.VLLM_BATCH_INVARIANT,
        )
