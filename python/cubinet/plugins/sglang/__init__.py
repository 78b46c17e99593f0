"""The plug-in for SGLang: what it registers in each process."""

from typing import Any
from unittest import mock

from cubinet.plugins.support import refuse

NAME = "cubinet"
_RESOLVE = "sglang.srt.server_args.ServerArgs.resolve_once"
_ADJUST = "sglang.srt.arg_groups.model_hook.handle_model_specific_adjustments"


def _choose_backend(arguments: Any) -> None:
    """Before SGLang fills in its defaults."""
    for phase in ("", "prefill_", "decode_"):
        if (backend := getattr(arguments, f"{phase}attention_backend")) not in (None, NAME):
            raise refuse("attention", f"the arguments ask for {backend}", "linear")
    if arguments.attention_backend is None:  # a second call finds the arguments sealed
        arguments.attention_backend = NAME


def _admit_gpt_oss(adjust: Any, arguments: Any) -> Any:
    """SGLang holds that model to a fixed list of the back ends that have sinks and windows."""
    from sglang.srt.arg_groups import model_hook

    named = model_hook.attention_backends_of

    def backends_of(view: Any) -> Any:
        is_gpt_oss = model_hook.model_config_of(arguments).hf_config.model_type == "gpt_oss"
        return ("fa3", "fa3") if is_gpt_oss else named(view)

    with mock.patch.object(model_hook, "attention_backends_of", backends_of):
        return adjust(arguments)


def _choose_runner(arguments: Any) -> None:
    """Others would change the router's results and the weights' layout."""
    if arguments.moe_runner_backend == "auto":
        arguments.moe_runner_backend = "triton"
    elif arguments.moe_runner_backend != "triton":
        reason = f"the arguments ask for {arguments.moe_runner_backend}"
        raise refuse("experts", reason, "attention,linear")


def _is_invariant() -> bool:
    from sglang.srt.runtime_context import get_exec

    return bool(get_exec().deterministic.enable_deterministic_inference)


def _create_backend(runner: Any) -> Any:
    from cubinet.plugins.sglang.attention import Backend

    return Backend(runner, _is_invariant())


def register(parts: list[str]) -> None:
    from sglang.srt.arg_groups import choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.layers.linear import LinearBase
    from sglang.srt.layers.quantization.base_config import LinearMethodBase
    from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from cubinet.plugins.linear import serve_linear_layers

    if "attention" in parts:
        register_attention_backend(NAME)(_create_backend)
        choices.add_attention_backend_choices([NAME])
        choices.add_deterministic_attention_backend_choices([NAME])
        choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
        HookRegistry.register(_RESOLVE, _choose_backend, HookType.BEFORE)
        HookRegistry.register(_ADJUST, _admit_gpt_oss, HookType.AROUND)
    if "experts" in parts:
        from cubinet.plugins.sglang.experts import serve_experts

        HookRegistry.register(_RESOLVE, _choose_runner, HookType.BEFORE)
        serve_experts(_is_invariant)
    if "recurrent" in parts:
        from cubinet.plugins.sglang.recurrent import serve_recurrent_layers

        serve_recurrent_layers(_is_invariant)
    if "linear" in parts:
        serve_linear_layers(LinearBase, LinearMethodBase, UnquantizedLinearMethod, _is_invariant)
