"""transformers' experts interface, for 16-bit weights."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from cubinet.ops._moe import moe, unfuse

Curve = Callable[[Tensor], Tensor]

_CURVES: dict[str, Curve] = {
    "silu": silu,
    "gelu_tanh": lambda g: gelu(g, approximate="tanh"),
    "relu": relu,
    "relu2": lambda g: relu(g).square(),
    "sigmoid": torch.sigmoid,
}


def _gated_forms(g: Tensor, u: Tensor, limit: float) -> Iterator[tuple[str, float, Tensor]]:
    for name, curve in _CURVES.items():
        yield name, 0.0, curve(g) * u
    if limit:
        low, near = g.clamp(max=limit), u.clamp(-limit, limit)
        yield "silu", limit, silu(low) * near
        yield "swiglu_oai", limit, low * (1.702 * low).sigmoid() * (near + 1)
        yield "swiglu_step", limit, silu(g).clamp(max=limit) * near


def _identify_gate(module: Any) -> tuple[str, float, bool] | None:
    """Models hide their clamps, and even the order of the rows, in `_apply_gate`."""
    limit = float(getattr(module, "limit", None) or getattr(module, "swiglu_limit", None) or 0)
    sizes = torch.logspace(-2, 5, 36, dtype=torch.float64, device="cpu")
    g, u = torch.cartesian_prod(*2 * [torch.cat([-sizes, sizes])]).unbind(1)
    for is_interleaved in (False, True):
        both = torch.stack([g, u], int(is_interleaved)).flatten()
        found = module._apply_gate(both[None])[0]
        for name, own_limit, wanted in _gated_forms(g, u, limit):
            if torch.allclose(found, wanted, rtol=1e-6, atol=1e-9):
                return name, own_limit, is_interleaved
    return None


def _identify_plain(module: Any) -> tuple[str, float, bool] | None:
    values = torch.linspace(-30, 30, 241, dtype=torch.float64, device="cpu")
    found = module.act_fn(values)
    names = [name for name, curve in _CURVES.items() if torch.allclose(found, curve(values))]
    return (names[0], 0.0, False) if names else None


def identify(module: Any) -> tuple[str, float, bool]:
    """Returns the activation, its limit, and whether gates and ups alternate."""
    form = _identify_gate(module) if module.has_gate else _identify_plain(module)
    if form is None or getattr(module, "has_post_expert_norm", False):
        raise NotImplementedError(
            f"{type(module).__name__} has an activation or a norm that cubinet's experts lack"
        )
    return form


def _prepare(module: Any) -> None:
    """Transposed weights keep their shape and values, but get the inputs innermost."""
    form = identify(module)
    for name, weights in module.named_parameters(recurse=False):
        if module.is_transposed and name.endswith("_proj"):
            weights.data = weights.data.mT.contiguous().mT
    module._cubinet_form = form


_prepare = torch.compiler.disable(_prepare)


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if not hasattr(module, "_cubinet_form"):
        _prepare(module)
    activation, limit, is_interleaved = module._cubinet_form
    name = "gate_up_proj" if module.has_gate else "up_proj"
    up, down = (
        w.mT if module.is_transposed else w for w in (getattr(module, name), module.down_proj)
    )
    up_bias = getattr(module, f"{name}_bias") if module.has_bias else None
    first = {"gate": None, "up": up, "up_bias": up_bias}
    result = moe(
        hidden_states.to(up.dtype).contiguous(),
        top_k_index.contiguous(),
        top_k_weights.contiguous(),
        down=down,
        **(unfuse(up, up_bias, is_interleaved) if module.has_gate else first),
        down_bias=module.down_proj_bias if module.has_bias else None,
        activation=activation,
        gate_limit=limit,
        up_limit=limit,
    )
    return result.to(hidden_states.dtype)
