"""What CUBINET_PLUGIN changes in a platform of vLLM.

vLLM imports this while its own modules are half loaded, so they are imported where they are used.
"""

from typing import Any

import cubinet
from cubinet.plugins import chosen_parts
from cubinet.plugins.vllm import DENSE_BACKEND, MLA_BACKEND, SPARSE_BACKEND


def _claim_attention(config: Any) -> None:
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

    from cubinet.plugins.support import refuse

    attention, model = config.attention_config, config.model_config
    # For the models of that map, vLLM may have named a back end itself.
    is_users = model is None or model.architecture not in MODELS_CONFIG_MAP
    named = [attention.mla_prefill_backend, *attention.backend_per_kind.values()]
    for backend in [*named, attention.backend] if is_users else named:
        if backend is not None and backend.name != "CUSTOM":
            raise refuse("attention", f"the arguments ask for {backend.name}", "linear")
    if getattr(model, "rswa_window", None) is not None:
        raise refuse("attention", "the model has a reference sliding window", "linear")
    if attention.use_prefill_query_quantization:
        raise refuse("attention", "queries are never quantised", "linear")
    attention.mla_prefill_backend = MLAPrefillBackendEnum.CUSTOM


def _check_linear(config: Any) -> None:
    from cubinet.plugins.support import refuse

    if (backend := config.kernel_config.linear_backend) != "auto":
        raise refuse("linear layers", f"the arguments ask for {backend}", "attention")


class OnCubinet:
    """Stands before a platform's class."""

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parts = chosen_parts()
        if "attention" in parts:
            _claim_attention(vllm_config)
        if "linear" in parts:
            _check_linear(vllm_config)
        # This enters the key of vLLM's compile cache, whose graphs hold one kernel or the other.
        vllm_config.additional_config["cubinet"] = [cubinet.__version__, *parts]
        super().check_and_update_config(vllm_config)  # type: ignore[misc]

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *others: Any, **named: Any
    ) -> Any:
        layer = attn_selector_config
        if "attention" not in chosen_parts():
            return super().get_attn_backend_cls(selected_backend, layer, *others, **named)  # type: ignore[misc]
        from vllm.logger import init_logger
        from vllm.utils.import_utils import resolve_obj_by_qualname

        from cubinet.plugins.support import refuse

        path = MLA_BACKEND if layer.use_mla else DENSE_BACKEND
        if layer.use_mla and layer.use_sparse:
            path = SPARSE_BACKEND
        reasons = resolve_obj_by_qualname(path).validate_configuration(
            device_capability=cls.get_device_capability(),  # type: ignore[attr-defined]
            **layer._asdict(),
        )
        if reasons:
            raise refuse("this attention", "; ".join(reasons), "linear")
        init_logger("vllm.cubinet").info_once(
            "Using cubinet %s for attention.", cubinet.__version__
        )
        return path
