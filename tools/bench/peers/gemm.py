"""GEMM: cuBLAS on bf16 weights; Marlin, Machete, Humming and PyTorch's kernel on packed ones;
DeepGEMM and cuBLASLt on block-scaled FP8; CUTLASS on int8 W8A8. Marlin, Machete, DeepGEMM and
CUTLASS come from vLLM.

Every call has its own weights, activations and result, as in cubinet-check.
"""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.timing import Call, copies_for, measure, named, noise

BLOCK = 128
SAMPLED = 128  # rows and channels
BITS = {"int4": 4, "int8": 8, "nvfp4": 4, "e4m3": 8}

Linear = Callable[[Tensor], Tensor]


class Layer:
    """Makes the calls, and keeps a corner of the first one's result, worked out in fp64."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.m, self.n, self.k = request["m"], request["n"], request["k"]
        self.weight, self.group_size = request["weight"], request["group_size"]
        self.expected = torch.empty(0)

    def copies(self, weight_bits: int, activation_bits: int) -> range:
        operands = (self.n * weight_bits + self.m * activation_bits) * self.k // 8
        return range(copies_for(operands + 2 * self.m * self.n))

    def expect(self, x: Tensor, w: Tensor) -> None:
        self.expected = x[:SAMPLED].double() @ w[:SAMPLED].double().t()

    def error_of(self, y: Tensor) -> float:
        difference = y[:SAMPLED, :SAMPLED].double() - self.expected
        return float((difference.norm(dim=1) / self.expected.norm(dim=1)).max())

    def packed_calls(self, w: Tensor, make_linear: Callable[[], Linear]) -> list[Call]:
        """`w` starts with the sampled channels' weights, of which each linear has a copy."""
        x = noise(self.m, self.k)
        self.expect(x, w)
        return [partial(make_linear(), x.clone()) for _ in self.copies(BITS[self.weight], 16)]

    def integers(self) -> tuple[Tensor, Tensor, Tensor]:
        """Symmetric weights: int32 words packed along k, their scales, and the sampled channels."""
        bits, group_size = BITS[self.weight], self.group_size or self.k
        shape = (self.n, self.k * bits // 32)
        words = torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32, device="cuda")
        scales = noise(self.n, self.k // group_size).abs() / (1 << bits)
        shifts = torch.arange(0, 32, bits, device="cuda")
        codes = (words[:SAMPLED, :, None] >> shifts).flatten(1) % (1 << bits) - (1 << bits - 1)
        return words, scales, codes * scales[:SAMPLED].double().repeat_interleave(group_size, 1)

    def integer_type(self) -> Any:
        from vllm.scalar_type import scalar_types

        return scalar_types.uint4b8 if self.weight == "int4" else scalar_types.uint8b128

    def fp8_calls(self, multiply: Callable[..., Tensor]) -> list[Call]:
        """`multiply` takes x, its scales, which lie along the tokens, w, its scales, and y."""

        def codes(rows: int) -> Tensor:
            return (100 * noise(rows, self.k)).clamp(-448, 448).to(torch.float8_e4m3fn)

        x, w = codes(self.m), codes(self.n)
        x_scales = torch.rand(self.k // BLOCK, (self.m + 3) // 4 * 4, device="cuda").t()[: self.m]
        w_scales = torch.rand(math.ceil(self.n / BLOCK), self.k // BLOCK, device="cuda")
        self.expect(
            x[:SAMPLED].double() * x_scales[:SAMPLED].repeat_interleave(BLOCK, 1),
            w[:SAMPLED].double() * w_scales[:1].repeat_interleave(BLOCK, 1),
        )
        return [
            partial(multiply, x.clone(), x_scales, w.clone(), w_scales, noise(self.m, self.n))
            for _ in self.copies(8, 8)
        ]


def cublas(layer: Layer) -> list[Call]:
    operands = [(noise(layer.m, layer.k), noise(layer.n, layer.k)) for _ in layer.copies(16, 16)]
    layer.expect(*operands[0])
    return [partial(torch.mm, x, w.t(), out=noise(layer.m, layer.n)) for x, w in operands]


def pytorch_int4(layer: Layer) -> list[Call]:
    if layer.group_size == 0:
        raise NotImplementedError("it has no scales for whole channels")
    words, scales, w = layer.integers()
    pairs = words.view(torch.uint8)
    packed = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8)
    numbers = torch.stack([scales.t(), torch.zeros_like(scales.t())], 2)

    def make_linear() -> Linear:
        own = packed.clone(), layer.group_size, numbers.clone()
        return lambda x: torch._weight_int4pack_mm(x, *own)

    return layer.packed_calls(w, make_linear)


def marlin(layer: Layer) -> list[Call]:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

    n, k, nothing = layer.n, layer.k, torch.empty(0, dtype=torch.int32, device="cuda")
    if layer.weight == "nvfp4":
        w, packed, scales, factor = marlin_utils_fp4.rand_marlin_weight_nvfp4_like(noise(n, k), 16)
        w = w.t()
        linear = partial(
            marlin_utils_fp4.apply_fp4_marlin_linear, weight_global_scale=factor, size_n=n, size_k=k
        )
    else:
        words, scales, w = layer.integers()
        packed = ops.gptq_marlin_repack(words.t().contiguous(), nothing, k, n, BITS[layer.weight])
        scales = marlin_utils.marlin_permute_scales(scales.t(), k, n, layer.group_size or -1)
        linear = partial(
            marlin_utils.apply_gptq_marlin_linear,
            **dict.fromkeys(("weight_zp", "g_idx", "g_idx_sort_indices"), nothing),
            wtype=layer.integer_type(),
            output_size_per_partition=n,
            input_size_per_partition=k,
            is_k_full=True,
        )
    linear = partial(linear, workspace=marlin_utils.marlin_make_workspace_new(packed.device))
    return layer.packed_calls(
        w, lambda: partial(linear, weight=packed.clone(), weight_scale=scales.clone())
    )


def machete(layer: Layer) -> list[Call]:
    from vllm import _custom_ops as ops

    (words, scales, w), kind = layer.integers(), layer.integer_type()
    packed = ops.machete_prepack_B(words.t(), scales.dtype, kind, scales.dtype)
    linear = partial(ops.machete_mm, b_type=kind, b_group_size=layer.group_size or -1)
    by_group = scales.t().contiguous()
    return layer.packed_calls(
        w, lambda: partial(linear, b_q=packed.clone(), b_group_scales=by_group.clone())
    )


def humming(layer: Layer) -> list[Call]:
    """It is given its own choice of kernel for this m, so that it compiles no other."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    words, scales, w = layer.integers()
    config = {"dtype": layer.weight, "group_size": layer.group_size}

    def make_linear() -> Linear:
        with torch.device("cuda"):
            module = HummingLayer(layer.n, layer.k, config, torch_dtype=scales.dtype)
        module.load_from_tensors({"weight": words, "weight_scale": scales})
        module.transform()
        tuning = get_heuristics_config(module.humming_config, layer.m) | {"use_pdl": False}
        return partial(module, tuning_config=json.dumps(tuning))

    return layer.packed_calls(w, make_linear)


def cublaslt_fp8(layer: Layer) -> list[Call]:
    def multiply(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, y: Tensor) -> Tensor:
        return torch._scaled_mm(x, w.t(), x_scales, w_scales.t(), out_dtype=y.dtype, out=y)

    return layer.fp8_calls(multiply)


def deep_gemm(layer: Layer) -> list[Call]:
    from vllm.third_party.deep_gemm import fp8_gemm_nt, set_pdl

    def multiply(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, y: Tensor) -> Tensor:
        fp8_gemm_nt((x, x_scales), (w, w_scales), y)
        return y

    set_pdl(False)
    return layer.fp8_calls(multiply)


def cutlass_int8(layer: Layer) -> list[Call]:
    from vllm import _custom_ops as ops

    x, w = ((40 * noise(rows, layer.k)).clamp(-128, 127).char() for rows in (layer.m, layer.n))
    x_scales, w_scales = (torch.rand(rows, 1, device="cuda") / 50 for rows in (layer.m, layer.n))
    layer.expect(x * x_scales, w * w_scales)
    return [
        partial(ops.cutlass_scaled_mm, x.clone(), w.clone().t(), x_scales, w_scales, torch.bfloat16)
        for _ in layer.copies(8, 8)
    ]


OF_INTEGERS = {"Marlin": marlin, "Machete": machete, "Humming": humming}
PEERS = {
    "int4": OF_INTEGERS | {"PyTorch int4": pytorch_int4},
    "int8": OF_INTEGERS,
    "w8a8": {"CUTLASS int8": cutlass_int8},
    "nvfp4": {"Marlin": marlin},
    "e4m3": {"DeepGEMM": deep_gemm, "cuBLASLt FP8": cublaslt_fp8},
}


def time_peers(request: dict[str, Any], _size: int, wanted: str) -> dict[str, dict[str, Any]]:
    """As in attention.py. A case with options is compared only with cuBLAS."""
    layer = Layer(request)
    peers = {"cuBLAS bf16": cublas} | (PEERS.get(layer.weight, {}) if request["plain"] else {})
    return {
        name: measure(partial(peer, layer), layer.error_of)
        for name, peer in named(peers, wanted).items()
    }
