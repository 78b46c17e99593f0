"""The kernels have no backward pass. Asking for one raises, so no gradient goes missing."""

from typing import Any

import torch
from torch import Tensor


# As an op, it raises when a compiled backward pass runs, and not while it is traced.
def _refuse(gradient: Tensor, source: Tensor) -> Tensor:
    raise NotImplementedError("cubinet's operators have no backward pass")


_refusal = torch.library.custom_op("cubinet::refuse_backward", _refuse, mutates_args=())
_refusal.register_fake(lambda gradient, source: torch.empty_like(source))


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, source: Tensor) -> Tensor:
        context.save_for_backward(source)
        return result.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _refusal(gradient, *context.saved_tensors)


def forward_only(result: Tensor, *sources: Tensor | None) -> Tensor:
    if torch.is_grad_enabled():
        for source in sources:
            if source is not None and source.requires_grad:
                return _ForwardOnly.apply(result, source)
    return result
