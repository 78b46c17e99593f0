"""Reads a checkpoint's `quantization_config`.

The tensors themselves say which layers are quantised, and to how many bits. So the lists and
patterns of layers need no reading, and only what the tensors cannot say is taken from here.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Scheme:
    """What a layer's tensors do not say.

    Args:
        layout: Of a `qweight`: "gptq", "gptq_v2", "awq" or "awq_gemv".
        group_sizes: Those that any layer may have, besides a whole channel.
        quantizes_input: FP8 layers are W8A8.
        int8_input: "symmetric" or "asymmetric", if layers of plain int8 are W8A8.
        ignores_zeros: `qzeros` holds nothing, and the weights are symmetric.
    """

    layout: str = ""
    group_sizes: frozenset[int] = frozenset()
    quantizes_input: bool = False
    int8_input: str = ""
    ignores_zeros: bool = False


# Keys that tell how the checkpoint was made, or only what its tensors tell too.
_HARMLESS = set(
    """
    quant_method producer provider version meta format fmt quantization_status
    global_compression_ratio
    ignore ignored_layers exclude_modules modules_to_not_convert modules_to_convert lm_head
    modules_in_block_to_quantize block_name_to_quantize to_quant_block_names quant_block_list
    module_name_preceding_first_block inside_layer_modules model_name_or_path model_file_base_name
    sym zero_point has_zero_point pre_quant_scale desc_act static_groups act_group_aware group_size
    damp_percent damp_auto_increment true_sequential dataset tokenizer model_seqlen batch_size mse
    pad_token_id cache_block_outputs amp iters lr minmax_lr nsamples seqlen scale_dtype
    autoround_version enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning
    gradient_accumulate_steps low_gpu_mem_usage train_bs
    backend use_cuda_fp16 use_exllama disable_exllama exllama_config max_input_length do_fuse
    fuse_max_seq_len modules_to_fuse
    activation_scheme scale_fmt expert_dtype kv_cache_scheme kv_cache_quant_algo
    """.split()  # noqa: SIM905
)


class _Reader:
    """Remembers the keys that were asked for, since any other may change what the tensors mean."""

    def __init__(self, config: Config) -> None:
        self.config, self.asked = config, set(_HARMLESS)

    def get(self, key: str) -> Any:
        self.asked.add(key)
        return self.config.get(key)

    def choose(self, key: str, *accepted: Any) -> Any:
        """The first that is accepted is the default. Text may be in any case."""
        return _check(key, self.get(key), accepted)

    def refuse_the_rest(self) -> None:
        for key, value in self.config.items():
            if value and key not in self.asked:
                raise ValueError(
                    f"quantization_config has the key {key!r}, which cubinet does not know"
                )


def _check(key: str, value: Any, accepted: tuple[Any, ...]) -> Any:
    value = accepted[0] if value is None else value.lower() if isinstance(value, str) else value
    if value not in accepted:
        raise ValueError(
            f"quantization_config has {key} {value!r}; accepted: {', '.join(map(repr, accepted))}"
        )
    return value


def _values_of(key: str, item: Any) -> Iterator[Any]:
    """At any depth, which takes in the overrides for single layers."""
    if isinstance(item, dict):
        for name, value in item.items():
            if name == key and value is not None:
                yield value
            yield from _values_of(key, value)


def _check_everywhere(config: Any, key: str, *accepted: Any) -> None:
    for value in _values_of(key, config):
        _check(key, value, accepted)


def _gptq(reader: _Reader) -> str:
    reader.asked |= {"bits", "dynamic"}
    _check_everywhere(reader.config, "bits", 4, 8, 16)
    reader.choose("pack_dtype", "int32")
    reader.choose("method", "gptq")
    key = "checkpoint_format" if reader.get("checkpoint_format") else "format"
    reader.choose("data_type", "int")
    return str(reader.choose(key, "gptq", "gptq_v2"))


def _awq(reader: _Reader) -> str:
    reader.choose("bits", 4)
    reader.choose("data_type", "int")
    reader.choose("backend", "autoawq", "auto")
    version = reader.choose("version" if reader.get("version") else "format", "gemm", "gemv")
    return "awq" if version == "gemm" else "awq_gemv"


def _auto_round(reader: _Reader) -> str:
    layouts = {
        "auto_round:auto_gptq": "gptq",
        "auto_round": "gptq_v2",
        "auto_round:auto_awq": "awq",
    }
    reader.asked |= {"bits", "extra_config"}
    _check_everywhere(reader.config, "bits", 4, 8, 16)
    reader.choose("data_type", "int")
    return layouts[reader.choose("packing_format", *layouts)]


def _fp8(reader: _Reader) -> str:
    reader.choose("weight_block_size", [128, 128])
    reader.choose("fmt", "e4m3")
    return ""


def _read_groups(reader: _Reader) -> None:
    for group in (reader.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        _check("num_bits", weights.get("num_bits"), (4, 8))
        _check("block_structure", weights.get("block_structure"), ([128, 128],))
        _check(
            "strategy",
            weights.get("strategy"),
            ("tensor", "channel", "group", "tensor_group", "block"),
        )


def _compressed_tensors(reader: _Reader) -> str:
    formats = ["pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8"]
    accepted = [f"{name}-quantized" for name in formats]
    reader.choose("format", *accepted, "mixed-precision")
    _check_everywhere(reader.get("config_groups"), "format", *accepted)
    _check_everywhere(reader.get("sparsity_config"), "format", "dense")
    _read_groups(reader)
    return ""


def _modelopt(reader: _Reader) -> str:
    reader.asked |= {"quant_algo", "quantized_layers"}
    algorithms = (
        "fp8 fp8_per_channel_per_token fp8_pb_wo mxfp8 nvfp4 w4a16_nvfp4 nvfp4_awq w4a16_awq"
    )
    _check_everywhere(reader.config, "quant_algo", *algorithms.split(), "mixed_precision")
    _read_groups(reader)
    return ""


_READERS: dict[str, Callable[[_Reader], str]] = {
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "fp8": _fp8,
    "mxfp4": lambda reader: "",
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
METHODS = tuple(_READERS)


def read_scheme(config: Config) -> Scheme:
    """Raises a ValueError that names the key, unless the config is understood in full."""
    reader = _Reader(config)
    method = reader.choose("quant_method", *METHODS)
    layout = _READERS[method](reader)
    reader.refuse_the_rest()
    inputs = [each for each in _values_of("input_activations", config) if each.get("num_bits") == 8]
    symmetries = [each.get("symmetric", True) for each in inputs if each.get("type") == "int"]
    algorithms = {str(name).lower() for name in _values_of("quant_algo", config)}
    return Scheme(
        layout,
        frozenset(size for size in _values_of("group_size", config) if size > 0),
        method == "fp8"
        or len(inputs) > len(symmetries)
        or not algorithms.isdisjoint(("fp8", "fp8_per_channel_per_token")),
        "" if not symmetries else "symmetric" if all(symmetries) else "asymmetric",
    )
