"""Linear layers from a quantised checkpoint's tensors, which must be on the GPU.

Arguments have the names that checkpoints use. The layers are for inference: they hold their weights
in a form that is not for storing, so asking for their state dicts raises an error.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cubinet.ops import PackedWeights, gemm, moe, pack, quantize
from cubinet.ops._backward import forward_only

__all__ = [
    "AWQLinear",
    "Experts",
    "FP8Linear",
    "GPTQLinear",
    "Int8Linear",
    "NVFP4Linear",
    "PackedLinear",
]


class _Linear(torch.nn.Module):
    def __init__(self, n: int, k: int, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = n, k
        self._keep("bias", None if bias is None else bias.detach().to(dtype))

    def _keep(self, name: str, tensor: Tensor | None) -> None:
        self.register_buffer(name, tensor)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """With keep_vars, torch.export and its like are listing the tensors, not saving them."""
        if not keep_vars:
            raise NotImplementedError(
                f"{type(self).__name__} {prefix[:-1]!r} holds its weights in a form that is not "
                "for storing; keep the checkpoint, and make the layer from its tensors again"
            )
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _rows_of(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ValueError(f"x has {x.shape[-1]} channels; the layer takes {self.in_features}")
        return _aligned(x).contiguous()

    def extra_repr(self) -> str:
        shape = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{shape}, bias={self.bias is not None}"


class PackedLinear(_Linear):
    """A layer with any packed weights.

    Args:
        weights: The result of `cubinet.pack`.
        bias: `[n]`, or None.
        input_scales: `[k]`, which multiply the input first; or None.
    """

    def __init__(
        self, weights: PackedWeights, bias: Tensor | None = None, input_scales: Tensor | None = None
    ) -> None:
        super().__init__(weights.n, weights.k, bias, weights.dtype)
        self._keep("packed", weights.data)
        self._keep("input_scales", None if input_scales is None else input_scales.to(weights.dtype))
        self._description = tuple(weights[1:])

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """A bias given here stands for the layer's own."""
        weights = PackedWeights(self.packed, *self._description)
        return gemm(
            x.contiguous(),
            weights,
            self.bias if bias is None else bias,
            input_scales=self.input_scales,
            dependent_launch=True,
        )


def _dtype_of(scales: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype or (torch.bfloat16 if scales.dtype == torch.float32 else scales.dtype)


class GPTQLinear(PackedLinear):
    """W4A16 or W8A16, from a GPTQ checkpoint.

    Args:
        qweight: int32 `[k * bits / 32, n]`.
        qzeros: int32 `[groups, n * bits / 32]`, or None for symmetric weights.
        scales: `[groups, n]`.
        g_idx: int32 `[k]`, each column's group, for act-order. A shard along k has the scales of
            all groups, and needs the group_size.
        bias: `[n]`, or None.
        bits: 4 or 8.
        group_size: From the config; needed where the shapes fit several. -1 is a whole channel.
        version: 2 for the gptq_v2 format.
        dtype: Of the activations; by default that of the scales.
    """

    def __init__(
        self,
        qweight: Tensor,
        qzeros: Tensor | None,
        scales: Tensor,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        bits: int = 4,
        group_size: int | None = None,
        version: int = 1,
        dtype: torch.dtype | None = None,
    ) -> None:
        if bits not in (4, 8) or version not in (1, 2):
            raise ValueError(f"bits is {bits} and version {version}; accepted: 4 or 8, and 1 or 2")
        weights = pack(
            qweight,
            scales,
            qzeros,
            format=f"int{bits}",
            layout="gptq" if version == 1 else "gptq_v2",
            dtype=_dtype_of(scales, dtype),
            k=None if g_idx is None else len(g_idx),
            group_size=0 if group_size == -1 else group_size,
            group_index=g_idx,
        )
        super().__init__(weights, bias)


class AWQLinear(PackedLinear):
    """W4A16, from the GEMM version of AWQ's format.

    Args:
        qweight: int32 `[k, n / 8]`.
        qzeros: int32 `[groups, n / 8]`.
        scales: `[groups, n]`.
        bias: `[n]`, or None.
        group_size: From the config; needed where the shapes fit several.
        dtype: Of the activations; by default that of the scales.
    """

    def __init__(
        self,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
        *,
        group_size: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        dtype = _dtype_of(scales, dtype)
        super().__init__(
            pack(qweight, scales, qzeros, layout="awq", dtype=dtype, group_size=group_size), bias
        )


class NVFP4Linear(PackedLinear):
    """NVFP4 weights. Activations stay in 16 bits, so a checkpoint's input scale is not needed.

    Args:
        weight: uint8 `[n, k / 2]`.
        weight_scale: e4m3 `[n, k / 16]`.
        weight_scale_2: ModelOpt's global scale, which multiplies; or `[n]`, for a fused layer.
        bias: `[n]`, or None.
        weight_global_scale: In its place, that of compressed-tensors, which divides.
        dtype: Of the activations.
    """

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        weight_scale_2: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        weight_global_scale: Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        if (weight_scale_2 is None) == (weight_global_scale is None):
            raise ValueError("give either weight_scale_2 or weight_global_scale")
        divides = weight_scale_2 is None
        scale = weight_global_scale if divides else weight_scale_2
        weights = pack(
            weight,
            weight_scale,
            format="nvfp4",
            dtype=dtype,
            global_scale=scale,
            global_divides=divides,
        )
        super().__init__(weights, bias)


def _aligned(matrix: Tensor) -> Tensor:
    """8-bit weights are not packed, so both operands get zeros if k is no multiple of 8."""
    k = matrix.shape[-1]
    return matrix if k % 8 == 0 else torch.nn.functional.pad(matrix, (0, -k % 16))


def _fp8_scales(scales: Tensor) -> Tensor:
    """A byte is E8M0, which stands for 2^(byte - 127)."""
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    if not scales.is_floating_point():
        raise TypeError(f"weight_scale_inv has dtype {scales.dtype}; it must be floating or uint8")
    return scales.detach().float()


class FP8Linear(_Linear):
    """W8A8 or W8A16, from an FP8 checkpoint.

    Args:
        weight: e4m3 `[n, k]`.
        weight_scale_inv: Scales that multiply: one for each 128 x 128 block, for each row, or for
            the whole. Those of uint8 are E8M0 exponents.
        bias: `[n]`, or None.
        quantize_input: Quantises the activations to e4m3, for each token and 128 channels.
        dtype: Of the activations and the bias.
    """

    def __init__(
        self,
        weight: Tensor,
        weight_scale_inv: Tensor,
        bias: Tensor | None = None,
        *,
        quantize_input: bool = True,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        if weight.dtype != torch.float8_e4m3fn or weight.dim() != 2:
            raise TypeError("weight must be a matrix of torch.float8_e4m3fn")
        super().__init__(weight.shape[0], weight.shape[1], bias, dtype)
        self.quantize_input = quantize_input
        # As integers, they are left alone when the model is cast.
        self._keep("codes", _aligned(weight.detach().view(torch.uint8)))
        self._keep("scale_bits", _fp8_scales(weight_scale_inv).view(torch.int32))

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """A bias given here stands for the layer's own."""
        bias = self.bias if bias is None else bias
        rows = self._rows_of(x)
        codes, x_scales = (
            quantize(rows, dependent_launch=True) if self.quantize_input else (rows, None)
        )
        w, w_scales = self.codes.view(torch.float8_e4m3fn), self.scale_bits.view(torch.float32)
        y = gemm(
            codes,
            w,
            bias,
            w_scales=w_scales,
            x_scales=x_scales,
            dtype=x.dtype,
            dependent_launch=True,
        )
        return forward_only(y, x)


def _float_bits(scales: Tensor | None) -> Tensor | None:
    """As integers, they are left alone when the model is cast."""
    return None if scales is None else scales.detach().float().flatten().view(torch.int32)


class Int8Linear(_Linear):
    """W8A8 on the integer tensor cores, from compressed-tensors' `int-quantized` format.

    Args:
        weight: int8 `[n, k]`.
        weight_scale: One for each row, or for the whole.
        bias: `[n]`, or None.
        input_scale: The static scale of the activations, or None to find one for each token.
        input_zero_point: The static zero point that goes with it, or None.
        symmetric_input: Without a static scale, False gives each token a zero point.
        dtype: Of the activations and the bias.
    """

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        input_scale: Tensor | None = None,
        input_zero_point: Tensor | None = None,
        symmetric_input: bool = True,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        if weight.dtype != torch.int8 or weight.dim() != 2:
            raise TypeError("weight must be a matrix of torch.int8")
        if input_scale is None and input_zero_point is not None:
            raise ValueError("input_zero_point is given, but no input_scale")
        super().__init__(weight.shape[0], weight.shape[1], bias, dtype)
        has_points = not symmetric_input if input_scale is None else input_zero_point is not None
        self._keep("codes", _aligned(weight.detach()))
        self._keep("scale_bits", _float_bits(weight_scale))
        self._keep("input_scale_bits", _float_bits(input_scale))
        self._keep("input_zero_point", None if input_zero_point is None else input_zero_point.int())
        self._keep("sums", weight.sum(1, dtype=torch.int32) if has_points else None)

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """A bias given here stands for the layer's own."""
        static, tokens = self.input_scale_bits, x.shape[:-1].numel()
        points = None if self.sums is None else x.new_empty(tokens, dtype=torch.int32)
        codes, x_scales = quantize(
            self._rows_of(x),
            "int8",
            global_scale=None if static is None else static.view(torch.float32),
            zero_points=points,
            global_zero_point=self.input_zero_point,
            dependent_launch=True,
        )
        y = gemm(
            codes,
            self.codes,
            self.bias if bias is None else bias,
            w_scales=self.scale_bits.view(torch.float32),
            x_scales=x_scales,
            x_zero_points=points,
            w_sums=self.sums,
            dtype=x.dtype,
            dependent_launch=True,
        )
        return forward_only(y, x)


class _Projection(_Linear):
    """The same layer of every expert."""

    def __init__(self, layers: Sequence[PackedLinear | FP8Linear]) -> None:
        first = layers[0]
        for number, layer in enumerate(layers):
            if not isinstance(layer, (PackedLinear, FP8Linear)):
                raise TypeError(
                    f"expert {number} is a {type(layer).__name__}; accepted: packed or FP8"
                )
            if getattr(layer, "input_scales", None) is not None:
                raise ValueError(f"expert {number} has input scales, which experts do not take")
            if _form_of(layer) != _form_of(first):
                raise ValueError(f"expert {number} is not quantised as the first is")
        super().__init__(first.out_features, first.in_features, None, torch.float32)
        for name, _ in first.named_buffers():
            self._keep(name, torch.stack([getattr(layer, name) for layer in layers]))
        self._description = getattr(first, "_description", None)

    def operands(self) -> tuple[Any, Tensor | None]:
        """The weights, and their scales."""
        if self._description is not None:
            return PackedWeights(self.packed, *self._description), None
        return self.codes.view(torch.float8_e4m3fn), self.scale_bits.view(torch.float32)


def _form_of(layer: torch.nn.Module) -> object:
    shapes = {name: tensor.shape for name, tensor in layer.named_buffers()}
    return getattr(layer, "_description", None), shapes


class Experts(torch.nn.Module):
    """The quantised experts of a layer, copied from their linear layers. Activations keep 16 bits.

    Args:
        gates: A packed or FP8 layer for each expert, without act-order; or None for no gate.
        ups: The same, in the format of the gates.
        downs: The same, in any format.
        activation: Any of `cubinet.activation`'s.
        gate_limit: As for that.
        up_limit: The same.
    """

    def __init__(
        self,
        gates: Sequence[PackedLinear | FP8Linear] | None,
        ups: Sequence[PackedLinear | FP8Linear],
        downs: Sequence[PackedLinear | FP8Linear],
        *,
        activation: str | None = "silu",
        gate_limit: float = 0.0,
        up_limit: float = 0.0,
    ) -> None:
        super().__init__()
        self.gate = None if gates is None else _Projection(gates)
        self.up, self.down = _Projection(ups), _Projection(downs)
        self.activation, self.gate_limit, self.up_limit = activation, gate_limit, up_limit

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
        """As for `cubinet.moe`, whose other options it passes on."""
        gate, gate_scales = (None, None) if self.gate is None else self.gate.operands()
        (up, up_scales), (down, down_scales) = self.up.operands(), self.down.operands()
        return moe(
            x.contiguous(),
            ids.contiguous(),
            weights.contiguous(),
            gate,
            up,
            down,
            gate_scales=gate_scales,
            up_scales=up_scales,
            down_scales=down_scales,
            gate_bias=None if self.gate is None else self.gate.bias,
            up_bias=self.up.bias,
            down_bias=self.down.bias,
            activation=self.activation,
            gate_limit=self.gate_limit,
            up_limit=self.up_limit,
            dependent_launch=True,
            **options,
        )
