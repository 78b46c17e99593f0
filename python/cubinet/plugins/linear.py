"""Quantised linear layers, for both engines.

The engine's own method creates a layer's parameters as the checkpoint has them, and its loader
shards and fuses them. Where that method would then repack them for its kernel, this takes over.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby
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
        "CompressedTensorsW8A16Fp8",
        "CompressedTensorsW4A4Fp4",
        "CompressedTensorsW4A16Fp4",
    ]
)

_UNSET = torch.finfo(torch.float32).min  # a scale before it is loaded


class _Parts(torch.nn.Module):
    """A fused layer whose parts have different global scales."""

    def __init__(self, parts: list[torch.nn.Module]) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(parts)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = torch.cat([part(x) for part in self.parts], -1)
        return y if bias is None else y + bias


def _scheme_of(layer: Any, method: Any) -> Any:
    return layer.scheme if type(method).__name__ == "CompressedTensorsLinearMethod" else method


def _widths_of(layer: Any, rows: int) -> list[int]:
    return list(getattr(layer, "logical_widths", None) or [rows])


def _scales_of_parts(scales: Tensor, parts: int) -> Tensor:
    """A checkpoint that is fused already sets only one of them."""
    scales = scales.float().flatten().expand(parts)
    return scales.where(scales > _UNSET, scales.max())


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
    order = tensors.get("g_idx", tensors.get("weight_g_idx"))
    groups = len(tensors["scales"]) if "scales" in tensors else tensors["weight_scale"].shape[1]
    if order is not None and size > 0 and groups != -(-len(order) // size):
        raise ValueError("its act-order groups are sharded along k, and so of uneven size")
    layout = "awq" if is_awq else "gptq_v2" if is_second else "gptq"
    return Scheme(layout, frozenset([size] if size > 0 else []), ignores_zeros=is_symmetric)


def _fp8(layer: Any, method: Any, tensors: Tensors) -> Scheme:
    name = "weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"
    scales, widths = tensors[name], _widths_of(layer, len(tensors["weight"]))
    if scales.dim() < 2 and scales.numel() in (1, len(widths)):
        counts = torch.tensor(widths, device=scales.device)
        tensors[name] = _scales_of_parts(scales, len(widths)).repeat_interleave(counts)
    if (tensors[name].float() == _UNSET).any():
        raise ValueError("the engine has not loaded its scales from the checkpoint")
    return Scheme(quantizes_input="A16" not in type(method).__name__)


def _split_by_global_scale(layer: Any, tensors: Tensors, name: str) -> list[Tensors]:
    widths = _widths_of(layer, len(tensors["weight_scale"]))
    factors = _scales_of_parts(tensors[name], len(widths))
    parts, first = [], 0
    for factor, run in groupby(zip(factors.tolist(), widths, strict=True), lambda part: part[0]):
        rows = slice(first, first := first + sum(width for _, width in run))
        own = {key: value[rows] if value.dim() == 2 else value for key, value in tensors.items()}
        parts.append(own | {name: factors.new_tensor(factor)})
    return parts


def _convert(layer: Any, method: Any, tensors: Tensors) -> torch.nn.Module:
    scheme, parts = Scheme(), [tensors]
    if "qweight" in tensors or hasattr(method, "pack_factor"):
        scheme = _integers(method, tensors)
    elif names := {"weight_scale_2", "weight_global_scale"} & set(tensors):
        parts = _split_by_global_scale(layer, tensors, names.pop())
    else:
        scheme = _fp8(layer, method, tensors)
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    layers = [make_linear(part, scheme, k, layer.params_dtype) for part in parts]
    return layers[0] if len(layers) == 1 else _Parts(layers)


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
