"""A layer of experts, given its routing: vLLM's Triton kernel, Marlin and DeepGEMM, and PyTorch's
grouped GEMM between vLLM's permutations. On FP8 weights, Triton and DeepGEMM quantise activations.

As in cubinet-check, calls share the weights and take turns with several routings.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from bench.timing import Call, measure, named, noise

ROUTINGS, BLOCK = 16, 128
GROUPS = {"e4m3": BLOCK, "int4": BLOCK, "mxfp4": 32}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]

# From x, the experts' ids and their weights to the result.
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


class Stack:
    """A matrix for each expert, as a checkpoint has it. Products with it are about 1 in size."""

    def __init__(self, weight: str, experts: int, n: int, k: int) -> None:
        self.weight, self.experts, self.n, self.k = weight, experts, n, k
        rows = n // BLOCK if weight == "e4m3" else n
        sizes = torch.rand(experts, rows, k // GROUPS.get(weight, k), device="cuda").add(0.5)
        sizes /= k**0.5
        if weight == "bf16":
            self.codes = noise(experts, n, k).div_(k**0.5)
        elif weight == "e4m3":
            self.codes, self.scales = noise(experts, n, k, dtype=torch.float8_e4m3fn), sizes
        else:
            self.codes = torch.randint(256, (experts, n, k // 2), dtype=torch.uint8, device="cuda")
            powers = sizes.log2().floor().exp2() / 2
            self.scales = (powers if weight == "mxfp4" else sizes / 4).bfloat16()

    def values(self, expert: int) -> Tensor:
        codes = self.codes[expert]
        if self.weight == "bf16":
            return codes.float()
        scales = self.scales[expert].float().repeat_interleave(GROUPS[self.weight], 1)
        if self.weight == "e4m3":
            return codes.float() * scales.repeat_interleave(BLOCK, 0)
        table = E2M1 + [-size for size in E2M1] if self.weight == "mxfp4" else range(-8, 8)
        nibbles = torch.stack([codes % 16, codes // 16], 2).flatten(1)
        return scales.new_tensor(table)[nibbles.long()] * scales


def _activate(both: Tensor) -> Tensor:
    inner = both.new_empty(len(both), both.shape[1] // 2)
    torch.ops._C.silu_and_mul(inner, both)
    return inner


def triton(first: Stack, second: Stack) -> Layer:
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    describe = {
        "e4m3": partial(config.fp8_w8a8_moe_quant_config, block_shape=[BLOCK, BLOCK]),
        "int4": partial(config.int4_w4a16_moe_quant_config, block_shape=[0, BLOCK]),
    }.get(first.weight)
    run = partial(fused_experts, quant_config=describe and describe(first.scales, second.scales))
    return lambda x, ids, weights: run(x, first.codes, second.codes, weights, ids)


def grouped_mm(first: Stack, second: Stack) -> Layer:
    from vllm.model_executor.layers.fused_moe import moe_permute_unpermute as order

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out = torch.empty_like(x)
        rows, _, starts, places, _ = order.moe_permute(x, None, ids, first.experts)
        multiply = partial(torch._grouped_mm, offs=starts[1:].int())
        outputs = multiply(_activate(multiply(rows, first.codes.mT)), second.codes.mT)
        order.moe_unpermute(out, outputs, weights, places, starts)
        return out

    return layer


def deep_gemm(first: Stack, second: Stack) -> Layer:
    from vllm.model_executor.layers.fused_moe import deep_gemm_utils as order
    from vllm.model_executor.layers.quantization.utils import fp8_utils
    from vllm.utils.deep_gemm import m_grouped_fp8_gemm_nt_contiguous

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        codes, scales = fp8_utils.per_token_group_quant_fp8(x, BLOCK)
        *rows, owners, places, _ = order.deepgemm_moe_permute(
            codes, scales, ids, first.experts, None, None
        )

        def multiply(quantised: Any, stack: Stack) -> Tensor:
            y = x.new_empty(len(owners), stack.n)
            m_grouped_fp8_gemm_nt_contiguous(quantised, (stack.codes, stack.scales), y, owners)
            return y

        both, out = multiply(tuple(rows), first), torch.empty_like(x)
        inner = fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor(both, use_ue8m0=False)
        order.deepgemm_unpermute_and_reduce(
            multiply(inner, second), ids, weights, places, None, out
        )
        return out

    return layer


def _for_marlin(stack: Stack, parts: int, n: int, k: int) -> tuple[Tensor, Tensor]:
    """Each of the matrix's parts is padded to n x k."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization import utils
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4, marlin_utils_fp8

    def padded(tensor: Tensor, fill: int) -> Tensor:
        apart = tensor.unflatten(1, (parts, -1))
        more = (0, tensor.shape[2] * (k - stack.k) // stack.k, 0, n - apart.shape[2])
        return torch.nn.functional.pad(apart, more, value=fill).flatten(1, 2)

    scales, bits = stack.scales.bfloat16(), 8 if stack.weight == "e4m3" else 4
    if stack.weight == "e4m3":
        scales = scales.repeat_interleave(BLOCK, 1)
        scales = marlin_utils_fp8.fp8_fused_exponent_bias_into_scales(scales)
    words = padded(stack.codes.view(torch.int32), 0).mT.contiguous()
    packed = ops.gptq_marlin_moe_repack(words, words.new_empty(len(words), 0), k, parts * n, bits)
    scales = utils.marlin_utils.marlin_moe_permute_scales(
        padded(scales, 1).mT, k, parts * n, GROUPS[stack.weight]
    )
    if stack.weight == "mxfp4":
        scales = marlin_utils_fp4.mxfp4_marlin_process_scales(scales.flatten(0, 1))
    return packed, scales.view(len(words), -1, parts * n)


def marlin(first: Stack, second: Stack) -> Layer:
    """It needs padded sizes, which vLLM gives it too."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    hidden, inner = first.k + -first.k % 256, second.k + -second.k % 128
    packed, scales = zip(
        _for_marlin(first, 2, inner, hidden), _for_marlin(second, 1, hidden, inner), strict=True
    )
    names = {"e4m3": "float8_e4m3fn", "int4": "uint4b8", "mxfp4": "float4_e2m1f"}
    kind = getattr(scalar_types, names[first.weight]).id
    run = partial(
        fused_marlin_moe,
        workspace=marlin_utils.marlin_make_workspace_new(first.codes.device, 4),
        moe_sum=lambda outputs, out, *_: ops.moe_sum(outputs, out),
    )

    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        x = x if hidden == first.k else torch.nn.functional.pad(x, (0, hidden - first.k))
        out = torch.empty_like(x)
        run(x, *packed, None, None, *scales, weights, ids, kind, output=out)
        return out[:, : first.k]

    return layer


PEERS: dict[str, dict[str, Callable[[Stack, Stack], Layer]]] = {
    "bf16": {"vLLM Triton": triton, "PyTorch grouped": grouped_mm},
    "e4m3": {"vLLM Triton": triton, "Marlin": marlin, "DeepGEMM": deep_gemm},
    "int4": {"vLLM Triton": triton, "Marlin": marlin},
    "mxfp4": {"Marlin": marlin},
}


@lru_cache(maxsize=1)
def _stacks(weight: str, experts: int, hidden: int, inner: int) -> tuple[Stack, Stack]:
    return Stack(weight, experts, 2 * inner, hidden), Stack(weight, experts, hidden, inner)


def _draw_ids(request: dict[str, Any]) -> Tensor:
    ranks = torch.arange(1.0, request["experts"] + 1, device="cuda")
    odds = {"even": ranks / ranks, "zipf": ranks.reciprocal().log1p()}
    chosen = odds.get(request["routing"], (ranks <= request["top_k"]).float())
    return chosen.expand(request["m"], -1).multinomial(request["top_k"]).int()


def time_peers(request: dict[str, Any], _size: int, wanted: str) -> dict[str, dict[str, Any]]:
    """As in attention.py. The error is that of the first token."""
    peers = named(PEERS.get(request["weight"], {}), wanted)
    if not peers or (request["weight"] == "int4" and request["group_size"] != BLOCK):
        return {}
    first, second = _stacks(*(request[k] for k in ("weight", "experts", "hidden", "intermediate")))
    x, routings = noise(request["m"], first.k), [_draw_ids(request) for _ in range(ROUTINGS)]
    weights = torch.rand(routings[0].shape, device="cuda")
    expected = torch.zeros(first.k, device="cuda")
    for expert, weight in zip(routings[0][0].tolist(), weights[0], strict=True):
        gate, up = (first.values(expert) @ x[0].float()).chunk(2)
        expected += weight * second.values(expert) @ (torch.nn.functional.silu(gate) * up)

    def calls(peer: Callable[[Stack, Stack], Layer]) -> list[Call]:
        layer = peer(first, second)
        return [partial(layer, x, ids, weights) for ids in routings]

    def error_of(out: Tensor) -> float:
        return float((out[0] - expected).norm() / expected.norm())

    return {name: measure(partial(calls, peer), error_of) for name, peer in peers.items()}
