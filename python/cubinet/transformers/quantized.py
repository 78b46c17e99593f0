"""Importing this makes `from_pretrained` load quantised checkpoints onto cubinet's kernels.

transformers loads the tensors that are not quantised. The others go from the files to the GPU one
layer at a time, and are packed there. They also stay mapped, for `save_pretrained` to write.
"""

import json
import os
import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, modeling_utils
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin
from transformers.utils.versions import require_version

from cubinet import capi
from cubinet.checkpoints import METHODS, read_scheme
from cubinet.transformers._modules import Quantized, QuantizedExperts, QuantizedLinear, Tensors

require_version("transformers>=5.12")

# transformers' KV cache has 16 bits, so these are only kept.
_OF_THE_CACHE = re.compile(r"\.([qkv]|kv|prob)_(scale|zero_point|bias)$")
_OF_EXPERTS = re.compile(r"(.*\.experts)\.(\d+\.\w+\.\w+)")
_OF_QUANTISED_LAYERS = {"qweight", "weight_packed", "weight_scale", "weight_scale_inv"}


def _is_quantised(name: str, tensor: Tensor) -> bool:
    """Some older models store their causal masks, as `bias`."""
    has_codes = tensor.element_size() == 1 and tensor.dim() > 1 and name != "bias"
    return has_codes or name.rpartition(".")[2] in _OF_QUANTISED_LAYERS


class _Config(QuantizationConfigMixin):
    """Writes back just what it has read."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.__dict__ |= settings


class _Files:
    """A checkpoint's tensors, mapped. They outlive a file that is deleted or replaced."""

    def __init__(self, paths: list[str] | None) -> None:
        if not paths or not all(path.endswith(".safetensors") for path in paths):
            raise ValueError("cubinet loads quantised checkpoints only from safetensors files")
        self.tensors: Tensors = {}
        self._facts = {path: os.stat(path) for path in map(os.path.realpath, paths)}
        for path in paths:
            with safe_open(path, "pt") as file:
                self.tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118

    def release(self) -> None:
        self.tensors, self._facts = {}, {}

    def check_unchanged(self) -> None:
        for path, before in self._facts.items():
            now = os.stat(path) if os.path.exists(path) else before
            if os.path.samestat(now, before) and now.st_mtime_ns != before.st_mtime_ns:
                raise RuntimeError(
                    f"{path} has been written to, and held this model's quantised tensors"
                )


def _refuse_layer(owner: str) -> NotImplementedError:
    return NotImplementedError(
        f"{owner} is quantised, and cubinet serves only plain linear layers, and experts that "
        "go through transformers' experts interface"
    )


def _path_in(model: Any, owner: str, name: str, known: Tensors, conversions: list[Any]) -> str:
    """Of the module that gets the owner's tensor `name`: transformers renames some layers."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if not isinstance(each, WeightRenaming)]
    given = f"{owner}.{name}"
    key, converter = rename_source_key(given, renamings, converters, model.base_model_prefix, known)
    if converter is not None and name == "weight":
        raise _refuse_layer(owner)
    return owner if key not in known and given in known else str(key).rpartition(".")[0]


def _replace(
    model: Any, owner: str, tensors: Tensors, known: Tensors, conversions: list[Any]
) -> list[str]:
    """Returns patterns for the layer's tensors, by either of its names."""
    are_experts = owner.endswith(".experts")
    path = _path_in(model, owner, "down_proj" if are_experts else "weight", known, conversions)
    layer = dict(model.named_modules()).get(path)
    if layer is None and "experts" not in owner:
        return []  # such as the head, under AutoModel
    if not (hasattr(layer, "has_gate") if are_experts else type(layer) is torch.nn.Linear):
        raise _refuse_layer(owner)
    model.set_submodule(
        path, (QuantizedExperts if are_experts else QuantizedLinear)(layer, tensors)
    )
    model.all_tied_weights_keys.pop(f"{path}.weight", None)
    rest = "" if are_experts else r"\w+$"
    return [rf"(^|\.){re.escape(name)}\.{rest}" for name in {owner, path}]


class _Quantizer(HfQuantizer):
    requires_calibration = True
    is_trainable = False
    is_compileable = True

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__(_Config(settings), pre_quantized=True)
        self._scheme = read_scheme(settings)
        self._kept: Tensors = {}

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **others: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if len(places) > 1 and places & {"cpu", "disk"}:
            raise ValueError(
                "device_map offloads a part of the model, and cubinet's layers need a GPU"
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype in (torch.float16, torch.bfloat16):
            return dtype
        warnings.warn(
            f"cubinet's layers take no {dtype}, so the model is loaded in bfloat16", stacklevel=2
        )
        return torch.bfloat16

    def preprocess_model(
        self, model: Any, dtype: Any = None, checkpoint_files: Any = None, **others: Any
    ) -> None:
        model.is_quantized, model.quantization_method = True, self.quantization_config.quant_method
        self._dtype, self._files = dtype, _Files(checkpoint_files)
        known, conversions = model.state_dict(), get_model_conversion_mapping(model)
        owners: dict[str, Tensors] = defaultdict(dict)
        for key, tensor in self._files.tensors.items():
            of_expert = _OF_EXPERTS.fullmatch(key)
            owner, name = of_expert.groups() if of_expert else key.rpartition(".")[::2]
            if _OF_THE_CACHE.search(key) and key not in known:
                self._kept[key] = tensor
            else:
                owners[owner][name] = tensor
        taken = [f"{re.escape(key)}$" for key in self._kept]
        for owner, tensors in owners.items():
            if any(_is_quantised(*item) for item in tensors.items()):
                taken += _replace(model, owner, tensors, known, conversions)
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *taken,
        }

    def _process_model_after_weight_loading(self, model: Any, **others: Any) -> Any:
        for path, layer in list(model.named_modules()):
            if isinstance(layer, Quantized):
                try:
                    layer.load(self._scheme, self._dtype)
                except (ValueError, TypeError, capi.Error) as error:
                    raise ValueError(f"cubinet cannot load {path}: {error}") from error
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Tensors, dict[str, str]]:
        """With copies, since the files that are about to be written may be the mapped ones."""
        self._files.check_unchanged()
        for layer in model.modules():
            if isinstance(layer, Quantized):
                layer.stored = {name: tensor.clone() for name, tensor in layer.stored.items()}
        self._kept = {key: tensor.clone() for key, tensor in self._kept.items()}
        self._files.release()
        return model.state_dict() | self._kept, {}


def _choose_quantizer(config: Any, given: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
    """Other methods are left to transformers, unless it would ignore them."""
    owners = config, config.get_text_config(decoder=True)
    settings = next(filter(None, (getattr(c, "quantization_config", None) for c in owners)), None)
    if settings is None or given is not None:
        return _choose_stock_quantizer(config, given, device_map, *args, **kwargs)
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = settings.get("quant_method")
    if (
        method is None
        or method not in METHODS
        and any(name.startswith(method) for name in AUTO_QUANTIZER_MAPPING)
    ):
        return _choose_stock_quantizer(config, given, device_map, *args, **kwargs)
    quantizer = _Quantizer(settings)
    quantizer.validate_environment(device_map)
    return quantizer, config, device_map


def _get_config_dict(cls: Any, /, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
    """ModelOpt's older checkpoints say how they are quantised only in a file of their own."""
    name = pretrained_model_name_or_path
    hub_keys = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
    of_hub = {key: kwargs[key] for key in hub_keys if key in kwargs}
    settings, rest = _get_stock_config_dict(cls, name, **kwargs)
    if (
        not settings
        or "quant_method" in (settings.get("quantization_config") or ())
        or os.path.isfile(name)
    ):
        return settings, rest
    path = cached_file(
        name,
        "hf_quant_config.json",
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **of_hub,
    )
    if path is not None:
        own = json.loads(Path(path).read_bytes()).get("quantization", {})
        settings["quantization_config"] = own | {"quant_method": "modelopt"}
    return settings, rest


_choose_stock_quantizer = modeling_utils.get_hf_quantizer
modeling_utils.get_hf_quantizer = _choose_quantizer
_get_stock_config_dict = PreTrainedConfig.get_config_dict.__func__
PreTrainedConfig.get_config_dict = classmethod(_get_config_dict)
