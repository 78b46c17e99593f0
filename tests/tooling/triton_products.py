"""Matrix products that Triton compiles for Blackwell, without a GPU. All have c = a @ b.T."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def tile(start, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return start + tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def plain(a, b, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    tl.store(tile(c, M, N), tl.dot(tl.load(tile(a, M, K)), tl.load(tile(b, N, K)).T))


@triton.jit
def scaled(a, b, a_scales, b_scales, c, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    x, y = tl.load(tile(a, M, K // 2)), tl.load(tile(b, N, K // 2))
    s, t = tl.load(tile(a_scales, M, K // 16)), tl.load(tile(b_scales, N, K // 16))
    tl.store(tile(c, M, N), tl.dot_scaled(x, s, "e2m1", y.T, t, "e2m1"))


@triton.jit
def tiled_scales(start, K: tl.constexpr):
    words = tl.load(tile(start, 1, 8 * K)).reshape(1, K // 64, 32, 4, 4)
    return words.trans(0, 3, 2, 1, 4).reshape(128, K // 16)


@triton.jit
def pipelined(
    a, b, a_scales, b_scales, c, steps, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    """Operands are stacked by step. Scales in the 128x4 layout make Triton use tcgen05.cp."""
    sums = tl.zeros((M, N), tl.float32)
    for i in tl.range(steps, num_stages=2):
        x, y = (
            tl.load(tile(a + i * M * K // 2, M, K // 2)),
            tl.load(tile(b + i * N * K // 2, N, K // 2)),
        )
        s, t = tiled_scales(a_scales + i * 8 * K, K), tiled_scales(b_scales + i * 8 * K, K)
        sums = tl.dot_scaled(x, s, "e2m1", y.T, t, "e2m1", sums)
    tl.store(tile(c, M, N), sums)


def compile_for(sm, kernel, types, **sizes):
    signature = dict(zip(kernel.arg_names, types, strict=False)) | dict.fromkeys(sizes, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(types) if name[0] == "*"}
    source = triton.compiler.ASTSource(kernel, signature, sizes, aligned)
    return triton.compile(source, target=GPUTarget("cuda", sm, 32))
