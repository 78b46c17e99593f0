"""Quantised linear layers, for both engines.

The engine's own method creates a layer's parameters as the checkpoint has them, and its loader
shards and fuses them. Where that method would then repack them for its kernel, this takes over.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubinet import capi
from cubinet.checkpoints import UNUSED, Scheme, make_linear
from cubinet.plugins.support import refuse

Tensors = dict[str, Tensor]

# The engines' methods, and compressed-tensors' schemes, that do nothing to a checkpoint's tensors
# but multiply by them. Others rotate, smooth or quantise further.
_PLAIN_METHODS = frozenset(
    [
        "AutoGPTQLinearMethod",
        "GPTQLinearMethod",
        "GPTQMarlinLinearMethod",
        "AutoAWQLinearMethod",
        "AutoAWQMarlinLinearMethod",
        "AWQLinearMethod",
        "Fp8LinearMethod",
        "FBGEMMFp8LinearMethod",
        "W8A8Fp8LinearMethod",
        "ModelOptLinearMethod",
        "ModelOptFp8LinearMethod",
        "ModelOptFp8PcPtLinearMethod",
        "ModelOptFp4LinearMethod",
        "ModelOptNvFp4LinearMethod",
        "ModelOptNvFp4A16LinearMethod",
        "ModelOptNvFp4W4A16LinearMethod",
        "CompressedTensorsWNA16",
        "CompressedTensorsW8A8Fp8",
        "CompressedTensorsW8A8Int8",
        "CompressedTensorsW8A16Fp8",
        "CompressedTensorsW4A4Fp4",
        "CompressedTensorsW4A16Fp4",
    ]
)

_UNSET = torch.finfo(torch.float32).min  # a scale before it is loaded


def _scheme_of(layer: Any, method: Any) -> Any:
    return layer.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method


def _scales_of_rows(layer: Any, scales: Tensor, rows: int) -> Tensor:
    """From one for each part of a fused layer, of which a fused checkpoint sets only one."""
    widths = getattr(layer, "logical_widths", None) or [rows]
    if scales.dim() < 2 and scales.numel() in (1, len(widths)):
        scales = scales.float().flatten().expand(len(widths))
        scales = scales.where(scales > _UNSET, scales.max())
        scales = scales.repeat_interleave(torch.tensor(widths, device=scales.device))
    if (scales.float() == _UNSET).any():
        raise ValueError("the engine has not loaded its scales from the checkpoint")
    return scales


def _integers(method: Any, tensors: Tensors) -> Scheme:
    """The engines allocate an index and zero points whether or not the checkpoint has them."""
    config = method.quant_config if "qweight" in tensors else method
    is_awq, size = "AWQ" in type(method).__name__, config.group_size
    is_second = getattr(config, "checkpoint_format", "") == "gptq_v2"
    if is_awq and config.weight_bits != 4:
        raise ValueError(f"it has AWQ weights of {config.weight_bits} bits; accepted: 4")
    if not getattr(config, "desc_act", False):
        tensors.pop("g_idx", None)
    is_symmetric = getattr(config, "is_sym", False)
    layout = "awq" if is_awq else "gptq_v2" if is_second else "gptq"
    return Scheme(layout, frozenset([size] if size > 0 else []), ignores_zeros=is_symmetric)


def _convert(layer: Any, method: Any, tensors: Tensors) -> torch.nn.Module:
    if "qweight" in tensors or hasattr(method, "pack_factor"):
        scheme = _integers(method, tensors)
    else:
        names = "weight_scale_2", "weight_global_scale", "weight_scale_inv", "weight_scale"
        name = next(name for name in names if name in tensors)
        rows = len(tensors["weight_packed" if "weight_packed" in tensors else "weight"])
        tensors[name] = _scales_of_rows(layer, tensors[name], rows)
        scheme = Scheme(
            quantizes_input="A16" not in type(method).__name__,
            int8_input="symmetric" if getattr(method, "input_symmetric", True) else "asymmetric",
        )
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    return make_linear(tensors, scheme, k, layer.params_dtype)


class _Serving:
    """Stands before the engine's base class of linear methods."""

    def __init__(self, replaced: Any) -> None:
        self.quant_config = getattr(replaced, "quant_config", None)

    def create_weights(self, *arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError("cubinet's packed layers take no new weights")

    process_weights_after_loading = create_weights

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.cubinet(x, bias)


def _take_over(serving: Callable[[Any], Any], name: str, layer: Any) -> None:
    method = layer.quant_method
    parameters = {key: value.data for key, value in layer.named_parameters(recurse=False)}
    parameters.pop("bias", None)
    try:
        layer.cubinet = _convert(layer, _scheme_of(layer, method), dict(parameters))
    except (ValueError, TypeError, capi.Error) as error:
        raise refuse(name, str(error), "attention") from error
    for key in parameters.keys() - UNUSED:  # models look at their dtypes and devices
        setattr(layer, key, torch.nn.Parameter(parameters[key].new_empty(0), requires_grad=False))
    vars(layer).pop("input_quant_key", None)  # it asks for activations that are quantised already
    layer.quant_method = serving(method)


def serve_linear_layers(
    layer_base: type, method_base: type, unquantised: type, is_invariant: Callable[[], bool]
) -> None:
    """From now on, quantised layers that become part of a model run on cubinet's kernels."""
    serving = type("CubinetLinearMethod", (_Serving, method_base), {})

    def claim(parent: torch.nn.Module, name: str, layer: Any) -> None:
        method = vars(layer).get("quant_method") if isinstance(layer, layer_base) else None
        if method is None or isinstance(method, (unquantised, serving)):
            return
        name = getattr(layer, "prefix", "") or name
        kind = type(_scheme_of(layer, method)).__name__
        if kind not in _PLAIN_METHODS:
            raise refuse(name, f"it is quantised for {kind}", "attention")
        if is_invariant():
            raise refuse(
                name, "the engine is to be batch-invariant, which the GEMM is not", "attention"
            )
        method.process_weights_after_loading = partial(_take_over, serving, name)

    torch.nn.modules.module.register_module_module_registration_hook(claim)
