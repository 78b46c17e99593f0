"""GEMM: cuBLAS on bf16 weights, PyTorch's int4 kernel, and cuBLASLt's block-scaled FP8.

Every call has its own weights, activations and result, as in cubinet-check.
"""

import math
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch

from bench.timing import Call, copies_for, measure, noise

BLOCK = 128
SAMPLED = 128  # rows and channels


class Peer:
    """Makes the calls, and keeps a corner of the first one's result, worked out in fp64."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.m, self.n, self.k = request["m"], request["n"], request["k"]
        self.group_size = request["group_size"]
        self.expected = torch.empty(0)

    def copies(self, weight_bits: int, activation_bits: int) -> range:
        operands = (self.n * weight_bits + self.m * activation_bits) * self.k // 8
        return range(copies_for(operands + 2 * self.m * self.n))

    def expect(self, x: torch.Tensor, w: torch.Tensor) -> None:
        self.expected = x[:SAMPLED].double() @ w[:SAMPLED].double().t()

    def error_of(self, y: torch.Tensor) -> float:
        difference = y[:SAMPLED, :SAMPLED].double() - self.expected
        return float((difference.norm(dim=1) / self.expected.norm(dim=1)).max())

    def cublas(self) -> list[Call]:
        operands = [(noise(self.m, self.k), noise(self.n, self.k)) for _ in self.copies(16, 16)]
        self.expect(*operands[0])
        return [partial(torch.mm, x, w.t(), out=noise(self.m, self.n)) for x, w in operands]

    def int4(self) -> list[Call]:
        codes = torch.randint(16, (self.n, self.k), dtype=torch.uint8, device="cuda")
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        numbers = noise(self.k // self.group_size, self.n, 2)
        scales, zeros = (
            numbers[:, :SAMPLED].double().repeat_interleave(self.group_size, 0).unbind(2)
        )
        x = noise(self.m, self.k)
        self.expect(x, (codes[:SAMPLED].double() - 8) * scales.t() + zeros.t())
        multiply = torch._weight_int4pack_mm
        return [
            partial(multiply, x.clone(), packed.clone(), self.group_size, numbers.clone())
            for _ in self.copies(4, 16)
        ]

    def fp8(self) -> list[Call]:
        def codes(rows: int) -> torch.Tensor:
            return (100 * noise(rows, self.k)).clamp(-448, 448).to(torch.float8_e4m3fn)

        x, w = codes(self.m), codes(self.n)
        x_scales = torch.rand(self.k // BLOCK, self.m, device="cuda").t()
        w_scales = torch.rand(math.ceil(self.n / BLOCK), self.k // BLOCK, device="cuda")
        self.expect(
            x[:SAMPLED].double() * x_scales[:SAMPLED].repeat_interleave(BLOCK, 1),
            w[:SAMPLED].double() * w_scales[:1].repeat_interleave(BLOCK, 1),
        )
        multiply = partial(torch._scaled_mm, scale_a=x_scales, scale_b=w_scales.t())
        return [
            partial(
                multiply,
                x.clone(),
                w.clone().t(),
                out_dtype=torch.bfloat16,
                out=noise(self.m, self.n),
            )
            for _ in self.copies(8, 8)
        ]


def time_peers(request: dict[str, Any], _size: int, wanted: str) -> dict[str, dict[str, Any]]:
    """As in attention.py."""
    peer = Peer(request)
    peers: dict[str, Callable[[], list[Call]]] = {"cuBLAS bf16": peer.cublas}
    if request["plain"] and request["weight"] == "int4" and request["group_size"] > 0:
        peers["PyTorch int4"] = peer.int4
    if request["plain"] and request["weight"] == "e4m3":
        peers["cuBLASLt FP8"] = peer.fp8
    return {
        name: measure(prepare, peer.error_of)
        for name, prepare in peers.items()
        if fnmatch(name.lower(), wanted.lower())
    }
