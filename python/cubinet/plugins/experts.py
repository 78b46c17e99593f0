"""The weights of an MoE layer, for both engines.

Their own loaders fill stacked parameters of 16 bits or of gpt-oss's MXFP4. For any other format the
parameters are empty, and their loader keeps this rank's share of each tensor of the checkpoint.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cubinet import capi
from cubinet.checkpoints import UNUSED, Scheme, make_experts, read_scheme
from cubinet.ops._description import SIXTEEN_BITS
from cubinet.ops._moe import moe, unfuse
from cubinet.plugins.support import refuse

MXFP4_BLOCK = 32

# From x, the ids and their weights, with more options of `moe`, to the result.
Run = Callable[..., Tensor]

_OF_GPTQ_AND_AWQ = ("qweight", "qzeros", "scales")
_TENSORS = (
    *_OF_GPTQ_AND_AWQ,
    *("g_idx", "weight", "bias", "pre_quant_scale"),
    *(f"weight_{end}" for end in ("packed", "zero_point", "g_idx", "global_scale")),
    *(f"weight_scale{end}" for end in ("", "_inv", "_2")),
)


@dataclass(frozen=True)
class Shard:
    """This rank's experts. `rank` and `ranks` are those that divide each one's width."""

    name: str
    experts: int
    hidden: int
    inner: int
    rank: int
    ranks: int
    dtype: torch.dtype
    has_gate: bool
    is_interleaved: bool
    options: dict[str, Any]  # the activation and its limits

    def make_experts(self, tensors: dict[str, Tensor], scheme: Scheme) -> torch.nn.Module:
        shape = self.experts, self.hidden, self.inner
        try:
            return make_experts(tensors, scheme, shape, self.dtype, self.has_gate, **self.options)
        except (ValueError, TypeError, capi.Error) as error:
            raise refuse_experts(self.name, str(error)) from error


def refuse_experts(name: str, reason: str) -> ValueError:
    return refuse(name, reason, "attention,linear")


def _bind_16_bits(shard: Shard, first: Tensor, down: Tensor, *biases: Tensor | None) -> Run:
    """`first` has the gates and the ups. The biases are its own, and down's."""
    bias, down_bias = (None if each is None else each.to(shard.dtype) for each in biases)
    ups = {"gate": None, "up": first, "up_bias": bias}
    ups = unfuse(first, bias, shard.is_interleaved) if shard.has_gate else ups
    return partial(
        moe, **ups, down=down, down_bias=down_bias, dependent_launch=True, **shard.options
    )


def _pack_gpt_oss(shard: Shard, layer: Any, bias_name: str) -> Run:
    tensors = {}
    for own, stored in (("w13", "gate_up_proj"), ("w2", "down_proj")):
        for end, kind in (("weight", "blocks"), ("weight_scale", "scales"), (bias_name, "bias")):
            parameter = getattr(layer, f"{own}_{end}")
            tensors[f"{stored}_{kind}"], parameter.data = parameter.data, parameter.new_empty(0)
    run: Run = shard.make_experts(tensors, Scheme())
    layer.cubinet = run
    return run


def bind_stacked(shard: Shard, layer: Any, is_mxfp4: bool, bias_name: str) -> Run:
    """Of a layer whose parameters the engine's own method has made."""
    if is_mxfp4:
        return _pack_gpt_oss(shard, layer, bias_name)
    names = "w13_weight", "w2_weight", f"w13_{bias_name}", f"w2_{bias_name}"
    found: list[Any] = [getattr(getattr(layer, name, None), "data", None) for name in names]
    return _bind_16_bits(shard, *found)


def scheme_of(name: str, method: str, model_config: Any) -> Scheme:
    """ModelOpt may keep its config in another file, and its tensors say all that is needed."""
    config = getattr(model_config, "quantization_config", None)
    if method.startswith("modelopt"):
        return Scheme()
    if config is None:
        raise refuse_experts(name, f"it is to be quantised with {method} while it is loaded")
    of_engine = ("packed_modules_mapping", "hf_config", "total_num_heads", "total_num_kv_heads")
    try:
        return read_scheme({key: value for key, value in config.items() if key not in of_engine})
    except ValueError as error:
        raise refuse_experts(name, str(error)) from error


class Collector:
    """`local_ids` leads from a parameter and a checkpoint's expert to this rank's copies of it."""

    def __init__(
        self, layer: Any, shard: Shard, scheme: Scheme, local_ids: Callable[..., Iterable[int]]
    ) -> None:
        self._shard, self._scheme, self._local_ids = shard, scheme, local_ids
        self._tensors: dict[str, Tensor] = {}
        for projection in ("w13", "w2"):
            for name in (*_TENSORS, *UNUSED):
                parameter = torch.nn.Parameter(torch.empty(0), requires_grad=False)
                parameter.weight_loader = partial(self._load, name)
                layer.register_parameter(f"{projection}_{name}", parameter)

    def finish(self, layer: Any) -> Run:
        tensors, self._tensors = self._tensors, {}
        if tensors and all(
            key.endswith(".weight") and tensor.dtype in SIXTEEN_BITS
            for key, tensor in tensors.items()
        ):
            return self._stack(tensors)
        run: Run = self._shard.make_experts(tensors, self._scheme)
        layer.cubinet = run
        return run

    def _stack(self, tensors: dict[str, Tensor]) -> Run:
        """A quantised checkpoint may leave a layer as it was."""
        shard = self._shard

        def stack(*parts: str) -> Tensor:
            rows = [tensors[f"{i}.{part}.weight"] for i in range(shard.experts) for part in parts]
            return torch.cat(rows).to(shard.dtype).unflatten(0, (shard.experts, -1))

        first = stack("w1", "w3") if shard.has_gate else stack("w3")
        return _bind_16_bits(shard, first, stack("w2"), None, None)

    def _load(
        self,
        name: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        experts = [expert for expert in self._local_ids(param, expert_id) if expert >= 0]
        is_in_order = name.endswith("g_idx") and bool((loaded_weight.diff() >= 0).all())
        if experts and name not in UNUSED and not is_in_order:
            own = self._cut(name, loaded_weight, shard_id == "w2")
            part = "w3" if shard_id == "w1" and not self._shard.has_gate else shard_id
            for expert in experts:
                self._tensors[f"{expert}.{part}.{name}"] = own.to(param.device, copy=True)
        return bool(experts)

    def _cut(self, name: str, tensor: Tensor, is_down: bool) -> Tensor:
        """Each item of the cut axis stands for a whole number of the expert's channels."""
        shard = self._shard
        is_transposed = name in _OF_GPTQ_AND_AWQ and self._scheme.layout != "awq_gemv"
        axis = 0 if is_down == is_transposed else max(tensor.dim() // 2, 1)
        if is_down and name == "bias" and shard.rank > 0:
            return torch.zeros_like(tensor)
        if shard.ranks == 1 or tensor.dim() <= axis or tensor.shape[axis] == 1:
            return tensor.contiguous()
        channels, rest = divmod(shard.inner * shard.ranks, tensor.shape[axis])
        is_block = channels.bit_count() == 1 or channels in self._scheme.group_sizes
        if rest or not is_block or shard.inner % channels:
            raise refuse_experts(
                shard.name, f"a rank's width of {shard.inner} cuts the blocks of {name}"
            )
        return tensor.chunk(shard.ranks, axis)[shard.rank].contiguous()
