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

from cubinet import capi, nn
from cubinet.ops import pack
from cubinet.ops._operator import device_facts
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

# Activations stay in 16 bits, or get scales of their own for each 128 channels.
_UNUSED = {"bias", "weight_shape", "input_scale", "input_scale_ub", "input_global_scale"}

_UNSET = torch.finfo(torch.float32).min  # a scale before it is loaded


class _Parts(torch.nn.Module):
    """A fused layer whose parts have different global scales."""

    def __init__(self, parts: list[nn.NVFP4Linear]) -> None:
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


def _order_of(order: Tensor | None, groups: int, group_size: int) -> Tensor | None:
    if order is not None and group_size > 0 and groups != -(-len(order) // group_size):
        raise ValueError("its act-order groups are sharded along k, and so of uneven size")
    return order


def _gptq(layer: Any, config: Any, tensors: Tensors) -> torch.nn.Module:
    zeros, order, scales = tensors.pop("qzeros"), tensors.pop("g_idx", None), tensors.pop("scales")
    is_ordered = getattr(config, "desc_act", False)
    return nn.GPTQLinear(
        tensors.pop("qweight"),
        None if getattr(config, "is_sym", False) else zeros,
        scales,
        _order_of(order if is_ordered else None, len(scales), config.group_size),
        bits=config.weight_bits,
        group_size=config.group_size if len(scales) > 1 else -1,
        version=2 if getattr(config, "checkpoint_format", "") == "gptq_v2" else 1,
        dtype=layer.params_dtype,
    )


def _awq(layer: Any, config: Any, tensors: Tensors) -> torch.nn.Module:
    if config.weight_bits != 4:
        raise ValueError(f"it has AWQ weights of {config.weight_bits} bits; accepted: 4")
    codes, zeros, scales = (tensors.pop(name) for name in ("qweight", "qzeros", "scales"))
    group_size = config.group_size if len(scales) > 1 else 0
    return nn.AWQLinear(codes, zeros, scales, group_size=group_size, dtype=layer.params_dtype)


def _packed_integers(layer: Any, scheme: Any, tensors: Tensors) -> torch.nn.Module:
    scales, bits = tensors.pop("weight_scale"), 32 // scheme.pack_factor
    if bits not in (4, 8):
        raise ValueError(f"it has weights of {bits} bits; accepted: 4, 8")
    weights = pack(
        tensors.pop("weight_packed"),
        scales,
        tensors.pop("weight_zero_point", None),
        format=f"int{bits}",
        layout="compressed_tensors",
        dtype=layer.params_dtype,
        group_size=scheme.group_size if scales.shape[1] > 1 else 0,
        group_index=_order_of(
            tensors.pop("weight_g_idx", None), scales.shape[1], scheme.group_size
        ),
    )
    return nn.PackedLinear(weights)


def _fp8(layer: Any, scheme: Any, tensors: Tensors) -> torch.nn.Module:
    weight = tensors.pop("weight")
    scales = tensors.pop("weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale")
    widths = _widths_of(layer, len(weight))
    if scales.dim() == 4:  # ModelOpt's blocks
        scales = scales[:, 0, :, 0]
    elif scales.dim() < 2 and scales.numel() in (1, len(widths)):
        counts = torch.tensor(widths, device=scales.device)
        scales = _scales_of_parts(scales, len(widths)).repeat_interleave(counts)
    if (scales.float() == _UNSET).any():
        raise ValueError("the engine has not loaded its scales from the checkpoint")
    has_fp8_cores = device_facts(weight.device.index or 0).sm >= 89
    quantize_input = has_fp8_cores and "A16" not in type(scheme).__name__
    return nn.FP8Linear(weight, scales, quantize_input=quantize_input, dtype=layer.params_dtype)


def _nvfp4(layer: Any, tensors: Tensors) -> torch.nn.Module:
    codes = tensors.pop("weight_packed" if "weight_packed" in tensors else "weight")
    scales, widths = tensors.pop("weight_scale"), _widths_of(layer, len(codes))
    name = "weight_scale_2" if "weight_scale_2" in tensors else "weight_global_scale"
    factors = _scales_of_parts(tensors.pop(name), len(widths)).tolist()
    parts, first = [], 0
    for factor, run in groupby(zip(factors, widths, strict=True), lambda part: part[0]):
        rows = slice(first, first := first + sum(width for _, width in run))
        own = {name: torch.tensor(factor, dtype=torch.float32, device=codes.device)}
        parts.append(nn.NVFP4Linear(codes[rows], scales[rows], **own, dtype=layer.params_dtype))
    return parts[0] if len(parts) == 1 else _Parts(parts)


def _convert(layer: Any, scheme: Any, tensors: Tensors) -> torch.nn.Module:
    """Takes from `tensors` those that it uses."""
    if "qweight" in tensors:
        make = _awq if "AWQ" in type(scheme).__name__ else _gptq
        return make(layer, scheme.quant_config, tensors)
    dtype = tensors["weight_packed" if "weight_packed" in tensors else "weight"].dtype
    if dtype == torch.int32 and hasattr(scheme, "pack_factor"):
        return _packed_integers(layer, scheme, tensors)
    if dtype == torch.float8_e4m3fn:
        return _fp8(layer, scheme, tensors)
    if dtype == torch.uint8 and {"weight_scale_2", "weight_global_scale"} & set(tensors):
        return _nvfp4(layer, tensors)
    raise ValueError(f"its weights have {dtype}, which is no format that a kernel reads")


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
    tensors = {key: value for key, value in parameters.items() if key not in _UNUSED}
    taken = list(tensors)
    try:
        layer.cubinet = _convert(layer, _scheme_of(layer, method), tensors)
        if tensors:
            raise ValueError(f"it has the tensors {', '.join(tensors)}")
        # A shape that no kernel takes shows now, and not in the first request.
        k = getattr(layer, "input_size_per_partition", layer.input_size)
        layer.cubinet(parameters[taken[0]].new_zeros((1, k), dtype=layer.params_dtype))
    except (ValueError, TypeError, capi.Error) as error:
        raise refuse(name, str(error), "attention") from error
    for key in taken:  # models look at their dtypes and devices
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
