"""The modules that take the place of a model's own. Their state dicts are the checkpoint's."""

from typing import Any

import torch
from torch import Tensor

from cubinet.checkpoints import Scheme, make_experts, make_linear
from cubinet.ops import _gpu
from cubinet.transformers._experts import identify

Tensors = dict[str, Tensor]


class Quantized(torch.nn.Module):
    def __init__(self, stored: Tensors) -> None:
        super().__init__()
        self.stored, self.is_loaded = stored, False
        # Until then, this tells a device map the layer's size, and us the layer's device.
        room = torch.empty(sum(t.nbytes for t in stored.values()), dtype=torch.uint8, device="meta")
        self.register_buffer("room", room, persistent=False)

    def _make(self, tensors: Tensors, scheme: Scheme, dtype: torch.dtype) -> torch.nn.Module:
        raise NotImplementedError

    def load(self, scheme: Scheme, dtype: torch.dtype) -> None:
        device = self.room.device if self.room.is_cuda else _gpu.DEVICE_TYPE
        del self.room
        tensors = {name: tensor.to(device, copy=True) for name, tensor in self.stored.items()}
        self.layer = self._make(tensors, scheme, dtype)
        self.dtype, self.is_loaded = dtype, True

    def _cast(self, x: Tensor) -> Tensor:
        return x.to(self.dtype) if torch.is_autocast_enabled(x.device.type) else x

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        """With keep_vars, torch.export and its like are listing the tensors that are in use."""
        if keep_vars or not self.is_loaded:
            return super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        destination = {} if destination is None else destination
        destination.update({prefix + name: tensor for name, tensor in self.stored.items()})
        return destination


class QuantizedLinear(Quantized):
    def __init__(self, replaced: torch.nn.Linear, stored: Tensors) -> None:
        super().__init__(stored)
        self.in_features, self.out_features = replaced.in_features, replaced.out_features

    def _make(self, tensors: Tensors, scheme: Scheme, dtype: torch.dtype) -> torch.nn.Module:
        layer = make_linear(tensors, scheme, self.in_features, dtype)
        if layer.out_features != self.out_features:
            raise ValueError(
                f"it has {layer.out_features} outputs, and the model {self.out_features}"
            )
        return layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(self._cast(x))


class QuantizedExperts(Quantized):
    def __init__(self, replaced: Any, stored: Tensors) -> None:
        super().__init__(stored)
        down = replaced.down_proj.mT if replaced.is_transposed else replaced.down_proj
        self.num_experts, self._shape, self._has_gate = len(down), down.shape, replaced.has_gate
        self._activation, self._limit, _ = identify(replaced)

    def _make(self, tensors: Tensors, scheme: Scheme, dtype: torch.dtype) -> torch.nn.Module:
        options = {
            "activation": self._activation,
            "gate_limit": self._limit,
            "up_limit": self._limit,
        }
        return make_experts(tensors, scheme, self._shape, dtype, self._has_gate, **options)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = self.layer(self._cast(hidden_states), top_k_index, top_k_weights)
        return result.to(hidden_states.dtype)
