"""Makes a layer's experts from a checkpoint's tensors."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cubinet import nn
from cubinet.checkpoints._config import Scheme
from cubinet.checkpoints._layers import make_linear

# The tensors of each expert's linear layer, by its projection and its number.
Layers = dict[tuple[str, int], dict[str, Tensor]]

_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"} | {
    f"{name}_proj": name for name in ("gate", "up", "down")
}
_OF_ONE_EXPERT = re.compile(rf"(\d+)\.({'|'.join(_PROJECTIONS)})\.(\w+)")
_OF_GPT_OSS = re.compile(r"(gate_up|down)_proj_(blocks|scales|bias)")


def _sort_tensors(tensors: dict[str, Tensor]) -> Layers:
    """gpt-oss stacks its experts, with gates in the even rows and ups in the odd ones."""
    layers: Layers = defaultdict(dict)
    for key, tensor in tensors.items():
        if match := _OF_ONE_EXPERT.fullmatch(key):
            layers[_PROJECTIONS[match[2]], int(match[1])][match[3]] = tensor
        elif match := _OF_GPT_OSS.fullmatch(key):
            name = {"blocks": "weight_packed", "scales": "weight_scale"}.get(match[2], "bias")
            parts = match[1].split("_")
            for number, own in enumerate(tensor.flatten(2) if match[2] == "blocks" else tensor):
                for first, part in enumerate(parts):
                    layers[part, number][name] = own[first :: len(parts)].contiguous()
        else:
            raise ValueError(f"it has the tensor {key}, which is of no format for experts")
    return dict(layers)


def make_experts(
    tensors: dict[str, Tensor],
    scheme: Scheme,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    has_gate: bool = True,
    **options: Any,
) -> nn.Experts:
    """Raises a ValueError, a TypeError or a cubinet.Error if any tensor is not understood.

    Args:
        tensors: The experts', on the GPU, by names such as "0.gate_proj.qweight".
        scheme: From `read_scheme`.
        shape: The experts, the model's width, and an expert's.
        dtype: Of the activations.
        has_gate: Whether the experts have gate projections.
        options: Of `cubinet.nn.Experts`.
    """
    (count, hidden, inner), layers = shape, _sort_tensors(tensors)
    scheme = replace(scheme, quantizes_input=False, int8_input="")

    def project(name: str, k: int) -> list[Any]:
        for number in range(count):
            if (name, number) not in layers:
                raise ValueError(f"expert {number} has no {name} projection")
        return [make_linear(layers.pop((name, i)), scheme, k, dtype) for i in range(count)]

    gates = project("gate", hidden) if has_gate else None
    experts = nn.Experts(gates, project("up", hidden), project("down", inner), **options)
    for name, number in layers:
        raise ValueError(f"the model has no {name} projection of expert {number}")
    # A shape that no kernel takes shows now, and not in the first request.
    x = next(experts.buffers()).new_zeros((1, hidden), dtype=dtype)
    experts(x, x.new_zeros((1, 1), dtype=torch.int32), x[:, :1])
    return experts
