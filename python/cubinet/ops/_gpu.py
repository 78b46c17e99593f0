"""What the operators ask of torch on every call.

The public forms take microseconds each. So the private ones that torch.compile's own code calls are
used where this version of torch has them.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubinet import simulator

DEVICE_TYPE = "cuda"

current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)
is_capturing = getattr(
    torch._C, "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing
)
on_device = torch.cuda.device
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)


_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_jit_tracing = torch._C._is_tracing


def is_intercepted() -> bool:
    """Whether something like make_fx records torch's ops, and would miss a direct launch."""
    if _is_jit_tracing():
        raise NotImplementedError(
            "torch.jit.trace cannot record cubinet's operators; use torch.compile or torch.export"
        )
    return bool(_dispatch_modes() or _has_function_mode() and _is_included(_PRE_DISPATCH))


def allocator(
    shape: Sequence[int], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Call the result only while that device is current."""
    if DEVICE_TYPE == "cuda" and (empty := getattr(_guards, "_empty_strided_cuda", None)):
        return partial(empty, tuple(shape), strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def recogniser(
    tensors: Sequence[Tensor], layouts: Sequence[tuple[Any, Any]]
) -> Callable[..., bool]:
    """Its result is true only of tensors with their dtypes and devices, and with these shapes and
    strides, in which None stands for any."""
    try:
        guards = _guards.TensorGuards(  # type: ignore[union-attr]
            *tensors,
            dynamic_dims_sizes=[shape for shape, _ in layouts],
            dynamic_dims_strides=[strides for _, strides in layouts],
        )
    except (AttributeError, TypeError):
        return lambda *others: False
    check: Callable[..., bool] = guards.check
    return check


def start_context() -> None:
    """Makes the current device's context current in this thread, which torch may not have done."""
    if not simulator.ENABLED:
        torch.cuda.current_stream().query()


if simulator.ENABLED:
    DEVICE_TYPE = "cpu"
    on_device = contextlib.nullcontext
    current_device = lambda: 0  # noqa: E731
    current_stream = simulator.stream
    is_capturing = lambda: False  # noqa: E731
