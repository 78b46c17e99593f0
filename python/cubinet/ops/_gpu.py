"""What the operators ask of torch on every call.

The public forms take microseconds each. So the private ones that torch.compile's own code calls are
used where this version of torch has them.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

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


def allocator(like: Tensor) -> Callable[[], Tensor]:
    """Call the result only while that tensor's device is current."""
    shape, strides = tuple(like.shape), like.stride()
    if like.is_cuda and (empty := getattr(_guards, "_empty_strided_cuda", None)):
        return partial(empty, shape, strides, like.dtype)
    return partial(torch.empty_strided, shape, strides, dtype=like.dtype, device=like.device)


def recogniser(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Its result is true only of tensors with these shapes, strides, dtypes and devices."""
    try:
        guards = _guards.TensorGuards(  # type: ignore[union-attr]
            *tensors,
            dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
            dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
        )
    except (AttributeError, TypeError):
        return lambda *others: False
    check: Callable[..., bool] = guards.check
    return check


def start_context() -> None:
    """Makes the current device's context current in this thread, which torch may not have done."""
    torch.cuda.current_stream().query()
