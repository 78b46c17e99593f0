"""Makes a linear layer from a checkpoint's tensors, whatever their format."""

import torch
from torch import Tensor

from cubinet import nn
from cubinet.checkpoints._config import Scheme
from cubinet.ops import PackedWeights, pack
from cubinet.ops._description import ceil_div
from cubinet.ops._operator import device_facts

# Except with int8, activations stay in 16 bits, or get scales of their own for each 128 channels.
UNUSED = {
    "weight_shape",
    "input_scale",
    "input_zero_point",
    "input_scale_ub",
    "input_global_scale",
    "activation_scale",
}


class _Tensors(dict[str, Tensor]):
    """Each is taken out when it is used."""

    def take(self, *names: str) -> Tensor:
        """The first that there is."""
        for name in names:
            if name in self:
                return self.pop(name)
        raise ValueError(f"it has no tensor {' or '.join(names)}")


def _bits_of(words: int, items: int) -> int:
    for bits in (4, 8):
        if words == ceil_div(items * bits, 32):
            return bits
    raise ValueError(f"it has {words} words for {items} weights; accepted: 4 or 8 bits for each")


def _group_size(scheme: Scheme, k: int, groups: int, order: Tensor | None = None) -> int:
    """A shard of an act-order layer has the groups of the whole."""
    sizes = sorted(size for size in scheme.group_sizes if ceil_div(k, size) == groups)
    if order is not None and not sizes:
        sizes = [size for size in scheme.group_sizes if ceil_div(k, size) < groups]
    if groups != 1 and len(sizes) != 1:
        raise ValueError(
            f"it has {groups} groups for {k} columns, which {len(sizes)} of the config's group "
            f"sizes {sorted(scheme.group_sizes)} fit"
        )
    return 0 if groups == 1 else sizes[0]


def _nibbles(words: Tensor) -> Tensor:
    return (words[..., None] >> torch.arange(0, 32, 4, device=words.device)).flatten(-2) & 15


def _from_awq_gemv(tensors: _Tensors, scheme: Scheme, k: int) -> None:
    """It is GPTQ's second version transposed, with padded groups whose zero points share words."""
    groups = ceil_div(k, max(scheme.group_sizes, default=k))
    zeros = _nibbles(tensors.take("qzeros"))[:, :groups].T.unflatten(1, (-1, 8))
    tensors["qzeros"] = (
        (zeros << torch.arange(0, 32, 4, device=zeros.device)).sum(-1).int().contiguous()
    )
    tensors["qweight"] = tensors.take("qweight").T.contiguous()
    tensors["scales"] = tensors.take("scales")[:, :groups].T.contiguous()


def _gptq_or_awq(tensors: _Tensors, scheme: Scheme, k: int, dtype: torch.dtype) -> PackedWeights:
    if not scheme.layout:
        raise ValueError("it has a qweight, which is not of the config's method")
    if scheme.layout == "awq_gemv":
        _from_awq_gemv(tensors, scheme, k)
    layout = "gptq_v2" if scheme.layout == "awq_gemv" else scheme.layout
    codes, scales, order = (
        tensors.take("qweight"),
        tensors.take("scales"),
        tensors.pop("g_idx", None),
    )
    bits = 4 if layout == "awq" else _bits_of(len(codes), k)
    zeros = tensors.take("qzeros")
    # Zero points in the middle say nothing, and would cost time.
    middle = (1 << bits - 1) - (layout == "gptq")
    is_symmetric = (
        scheme.ignores_zeros or (zeros.view(torch.uint8) == middle * (17 if bits == 4 else 1)).all()
    )
    return pack(
        codes,
        scales,
        None if is_symmetric else zeros,
        format=f"int{bits}",
        layout=layout,
        dtype=dtype,
        k=k,
        group_size=_group_size(scheme, k, len(scales), order),
        group_index=order,
    )


def _packed_integers(
    tensors: _Tensors, scheme: Scheme, k: int, dtype: torch.dtype
) -> PackedWeights:
    codes, scales = tensors.take("weight_packed"), tensors.take("weight_scale")
    scales, order = scales.expand(len(codes), -1).contiguous(), tensors.pop("weight_g_idx", None)
    return pack(
        codes,
        scales,
        tensors.pop("weight_zero_point", None),
        format=f"int{_bits_of(codes.shape[1], k)}",
        layout="compressed_tensors",
        dtype=dtype,
        k=k,
        group_size=_group_size(scheme, k, scales.shape[1], order),
        group_index=order,
    )


def _plain_integers(tensors: _Tensors, scheme: Scheme, k: int, dtype: torch.dtype) -> PackedWeights:
    """Of int8; or of ModelOpt's int4, in which a byte holds the same column of two rows."""
    codes, format = tensors.take("weight"), "int8"
    if codes.dtype == torch.uint8:
        rows = torch.stack([codes & 15, codes >> 4], 1).flatten(0, 1)
        codes, format = rows[:, ::2] | rows[:, 1::2] << 4, "int4"
    scales = tensors.take("weight_scale")
    scales = (scales if scales.dim() == 2 else scales.view(-1, 1)).expand(len(codes), -1)
    size = _group_size(scheme, k, scales.shape[1])
    return pack(codes, scales.T.contiguous(), format=format, dtype=dtype, group_size=size)


def _fp4(tensors: _Tensors, dtype: torch.dtype) -> PackedWeights:
    codes, scales = tensors.take("weight_packed", "weight"), tensors.take("weight_scale")
    if scales.shape[-1] == ceil_div(codes.shape[1], 16) and scales.dtype != torch.float8_e4m3fn:
        return pack(codes, scales, format="mxfp4", dtype=dtype)
    divides = "weight_scale_2" not in tensors
    scale = tensors.take("weight_scale_2", "weight_global_scale").float()
    return pack(
        codes, scales, format="nvfp4", dtype=dtype, global_scale=scale, global_divides=divides
    )


def _fp8(
    tensors: _Tensors, scheme: Scheme, bias: Tensor | None, dtype: torch.dtype
) -> torch.nn.Module:
    weight, scales = tensors.take("weight"), tensors.take("weight_scale_inv", "weight_scale")
    has_fp8_cores = device_facts(weight.device.index or 0).sm >= 89
    return nn.FP8Linear(
        weight,
        scales[:, 0, :, 0] if scales.dim() == 4 else scales,  # ModelOpt's blocks
        bias,
        quantize_input=scheme.quantizes_input and has_fp8_cores,
        dtype=dtype,
    )


def _is_w8a8(tensors: _Tensors, scheme: Scheme) -> bool:
    """The integer sums span all of k, so weights in groups keep 16-bit activations."""
    weight, scales = tensors.get("weight"), tensors.get("weight_scale")
    if not scheme.int8_input or weight is None or scales is None:
        return False
    return bool(weight.dtype == torch.int8 and (scales.dim() < 2 or scales.shape[1] == 1))


def _is_plain_fp8(tensors: _Tensors, k: int) -> bool:
    """MXFP8 has a byte of scale for each 32 columns of each row."""
    weight, scales = tensors.get("weight"), tensors.get("weight_scale")
    if weight is None or weight.dtype != torch.float8_e4m3fn:
        return False
    return scales is None or scales.itemsize > 1 or scales.shape != (len(weight), ceil_div(k, 32))


def _pack(tensors: _Tensors, scheme: Scheme, k: int, dtype: torch.dtype) -> PackedWeights:
    if "qweight" in tensors:
        return _gptq_or_awq(tensors, scheme, k, dtype)
    codes = _Tensors(tensors).take("weight_packed", "weight")
    if codes.dtype == torch.float8_e4m3fn:
        return pack(
            tensors.take("weight"), tensors.take("weight_scale"), format="mxfp8", dtype=dtype
        )
    if codes.dtype == torch.int32:
        return _packed_integers(tensors, scheme, k, dtype)
    if codes.dtype == torch.uint8 and codes.shape[1] != k:
        return _fp4(tensors, dtype)
    if codes.dtype in (torch.int8, torch.uint8):
        return _plain_integers(tensors, scheme, k, dtype)
    raise ValueError(f"its weights have {codes.dtype}, which is no format that a kernel reads")


def make_linear(
    tensors: dict[str, Tensor], scheme: Scheme, k: int, dtype: torch.dtype
) -> torch.nn.Module:
    """Raises a ValueError, a TypeError or a cubinet.Error if any tensor is not understood.

    Args:
        tensors: The layer's, on the GPU, by the last parts of their names.
        scheme: From `read_scheme`.
        k: The layer's input channels.
        dtype: Of the activations.
    """
    left = _Tensors({name: tensor for name, tensor in tensors.items() if name not in UNUSED})
    bias = left.pop("bias", None)
    if _is_plain_fp8(left, k):
        layer = _fp8(left, scheme, bias, dtype)
    elif _is_w8a8(left, scheme):
        is_symmetric = scheme.int8_input == "symmetric"
        layer = nn.Int8Linear(
            left.take("weight"),
            left.take("weight_scale"),
            bias,
            input_scale=tensors.get("input_scale"),
            input_zero_point=None if is_symmetric else tensors.get("input_zero_point"),
            symmetric_input=is_symmetric,
            dtype=dtype,
        )
    else:
        layer = nn.PackedLinear(
            _pack(left, scheme, k, dtype), bias, left.pop("pre_quant_scale", None)
        )
    if left:
        raise ValueError(f"it has the tensors {', '.join(left)}")
    # A shape that no kernel takes shows now, and not in the first request.
    layer(next(layer.buffers()).new_zeros((1, k), dtype=dtype))
    return layer
