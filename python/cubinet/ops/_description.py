"""Checks an operator's tensors, and says where in its C struct their addresses go."""

import ctypes
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops import _gpu

SIXTEEN_BITS = {torch.float16: capi.FP16, torch.bfloat16: capi.BF16}
FLOATS = {**SIXTEEN_BITS, torch.float32: capi.FP32}
EIGHT_BITS = {torch.int8: capi.INT8, torch.float8_e4m3fn: capi.E4M3}
SCALE_LAYOUTS = {
    "linear": capi.SCALE_LAYOUT_LINEAR,
    "8x4": capi.SCALE_LAYOUT_8X4,
    "128x4": capi.SCALE_LAYOUT_128X4,
}
ACTIVATIONS = {
    None: capi.ACTIVATION_NONE,
    "relu": capi.ACTIVATION_RELU,
    "gelu_tanh": capi.ACTIVATION_GELU_TANH,
    "relu2": capi.ACTIVATION_RELU_SQUARED,
    "sigmoid": capi.ACTIVATION_SIGMOID,
    "silu": capi.ACTIVATION_SILU,
    "swiglu_oai": capi.ACTIVATION_SWIGLU_OAI,
    "swiglu_step": capi.ACTIVATION_SWIGLU_STEP,
    "situ": capi.ACTIVATION_SITU,
}

# None stands for any extent.
Shape = Sequence[int | None]


def ceil_div(count: int, by: int) -> int:
    return (count + by - 1) // by


def choose(name: str, value: object, choices: dict[Any, int]) -> int:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; accepted: {', '.join(map(repr, choices))}")
    return choices[value]


def nonzero(name: str, value: float | None) -> float:
    """In the structs, zero stands for the default."""
    if value is not None and ctypes.c_float(value).value == 0:
        raise ValueError(f"{name} is {value}, which no kernel serves")
    return value or 0.0


def fp4_scale_count(layout: int, rows: int, columns: int) -> int:
    if layout == capi.SCALE_LAYOUT_LINEAR:
        return rows * columns
    tile = 8 if layout == capi.SCALE_LAYOUT_8X4 else 128
    return ceil_div(rows, tile) * tile * ceil_div(columns, 4) * 4


def common_device(tensors: dict[str, Tensor]) -> torch.device:
    first = next(iter(tensors))
    device = tensors[first].device
    for name, tensor in tensors.items():
        if tensor.device.type != _gpu.DEVICE_TYPE:
            raise ValueError(f"{name} is on {tensor.device}; it must be on a CUDA device")
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a plain tensor")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} on {device}")
    return device


class Description:
    """Everything about a call but its addresses. Errors name the argument."""

    is_empty = False

    def __init__(self, args: Any, tensors: dict[str, Tensor]) -> None:
        self.args = args
        self.tensors = tensors
        self.words: dict[str, int] = {}  # where each address goes, in units of 8 bytes
        self.blanks: dict[str, float] = {}  # what an empty call fills these tensors with

    def has(self, name: str) -> bool:
        return name in self.tensors

    def require(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise TypeError(f"{name} is None, but this call needs it")
        return self.tensors[name]

    def forbid(self, names: str, reason: str) -> None:
        for name in names.split():
            if name in self.tensors:
                raise ValueError(f"{name} is given, but {reason}")

    def dtype(self, name: str, dtypes: dict[torch.dtype, int]) -> int:
        return dtypes[self.check(name, *dtypes).dtype]

    def check(self, name: str, *dtypes: torch.dtype, shape: Shape | None = None) -> Tensor:
        tensor = self.require(name)
        if dtypes and tensor.dtype not in dtypes:
            accepted = " or ".join(map(str, dtypes))
            raise TypeError(f"{name} has dtype {tensor.dtype}; it must be {accepted}")
        if shape is not None and (
            len(shape) != tensor.dim()
            or any(want not in (None, got) for want, got in zip(shape, tensor.shape, strict=True))
        ):
            wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [{wanted}]")
        return tensor

    def count(self, names: Sequence[str], rows: int) -> None:
        """Those of these tensors that are given must have so many rows."""
        tensors = self.tensors
        for name in names:
            if name in tensors and tensors[name].shape[0] != rows:
                self.check(name, shape=(rows, *tensors[name].shape[1:]))

    def set(self, owner: Any, **fields: float) -> None:
        """ctypes would wrap an integer that does not fit."""
        for field, value in fields.items():
            setattr(owner, field, value)
            if isinstance(value, int) and abs(getattr(owner, field) - value) > abs(value) >> 20:
                raise ValueError(f"{field} is {value}, which is out of range")

    def point(self, name: str, owner: Any, field: str) -> None:
        """`owner` is the struct, or one inside it."""
        offset = ctypes.addressof(owner) - ctypes.addressof(self.args)
        self.words[name] = (offset + getattr(type(owner), field).offset) // 8
        setattr(owner, field, self.tensors[name].data_ptr())

    def packed(
        self, name: str, dtype: torch.dtype, shape: Shape, owner: Any = None, field: str = ""
    ) -> None:
        """An optional tensor that must be contiguous. By default it has a field of its own name."""
        if name not in self.tensors:
            return
        self.check(name, dtype)
        self.contiguous(name, shape)
        self.point(name, self.args if owner is None else owner, field or name)

    def contiguous(self, name: str, shape: Shape) -> None:
        if not self.check(name, shape=shape).is_contiguous():
            raise self._bad_strides(name, "it must be contiguous")

    def scalar(self, name: str, dtype: torch.dtype = torch.float32) -> None:
        """An optional number."""
        if name in self.tensors:
            self.packed(name, dtype, (1,) * self.tensors[name].dim())

    def fp4_scales(self, name: str, field: str) -> None:
        """Those of NVFP4 activations."""
        self.check(name, torch.float8_e4m3fn, torch.uint8)
        self.point(name, self.args, field)

    def count_fp4_scales(self, name: str, layout: int, width: int) -> None:
        shape = (self.args.m, width // 16)
        flat = (fp4_scale_count(layout, *shape),)
        self.contiguous(name, shape if layout == capi.SCALE_LAYOUT_LINEAR else flat)

    def strides(
        self, name: str, axes: int, dense: bool = True, may_repeat: bool = False
    ) -> list[int]:
        """Those of the tensor as `axes` axes, the first of which stands for all leading ones.

        With `dense`, they are followed by a last axis of adjacent elements. With `may_repeat`,
        strides of 0 are allowed.
        """
        tensor = self.tensors[name]
        dims = list(zip(tensor.shape, tensor.stride(), strict=True))
        width, step = dims.pop() if dense else (1, 1)
        if tensor.numel() == 0:
            return [0] * axes
        if width > 1 and step != 1:
            raise self._bad_strides(name, "its last axis must have a stride of 1")
        if any(
            extent > 1 and stride < width and not (may_repeat and stride == 0)
            for extent, stride in dims
        ):
            raise self._bad_strides(name, "its rows must not overlap")
        split = len(dims) - axes + 1
        leading = [dim for dim in dims[:split] if dim[0] > 1]
        if any(outer[1] != math.prod(inner) for outer, inner in pairwise(leading)):
            raise self._bad_strides(name, f"its first {split} axes must flatten into one")
        kept = [leading[-1] if leading else (1, width), *dims[split:]]
        return [stride if extent > 1 else width for extent, stride in kept]

    def rows(
        self, name: str, owner: Any, field: str, dense: bool = True, may_repeat: bool = False
    ) -> None:
        """A tensor with a row for each token and head, whose strides' names start with `field`."""
        prefix = "" if field == "data" else field + "_"
        token, head = self.strides(name, 2, dense, may_repeat)
        self.set(owner, **{prefix + "token_stride": token, prefix + "head_stride": head})
        self.point(name, owner, field)

    def _bad_strides(self, name: str, rule: str) -> ValueError:
        return ValueError(f"{name} has strides {list(self.tensors[name].stride())}; {rule}")
