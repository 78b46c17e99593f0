"""torch.compile, CUDA graphs, streams and threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import cubinet
from cubinet.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from support import E4M3, ON_GPU, assert_close, attend, ints, needs_gpu, normal, uniform, whole

# Without a GPU, inductor would spend its time on a C++ compiler.
BACKEND = "inductor" if ON_GPU else "aot_eager"


class Block(torch.nn.Module):
    """It uses every operator that a step can."""

    def __init__(self):
        super().__init__()
        self.project = cubinet.nn.PackedLinear(
            cubinet.pack(whole(256, 512, 128).byte(), uniform(2, 512) / 80)
        )
        self.output = cubinet.nn.FP8Linear((normal(256, 256) * 50).to(E4M3), uniform(2, 2) / 500)

    def forward(self, x, k, v, lengths):
        new = self.project(x).unflatten(-1, (8, 64)).split([4, 2, 2], 1)
        q = cubinet.cache_write(*new, k, v, lengths, rope_theta=1e4)
        recent = cubinet.attention(q, k, v, lengths, window=8, return_lse=True)
        earlier = cubinet.attention(q, k, v, lengths - 8, return_lse=True)
        out, _ = cubinet.merge([recent[0], earlier[0]], [recent[1], earlier[1]])
        return self.output(out.flatten(1))


def step_inputs(batch=2):
    x, k, v = (
        normal(batch, *shape, dtype=torch.bfloat16)
        for shape in [(256,), (600, 2, 64), (600, 2, 64)]
    )
    return x, k, v, 9 + whole(590, batch).int()


def assert_same_step(run, block, inputs):
    copies = [tensor.clone() for tensor in inputs]
    assert torch.equal(run(*inputs), block(*copies))
    assert all(map(torch.equal, inputs, copies))


def test_compile_in_one_graph_as_shapes_change():
    block = Block()
    compiled = torch.compile(block, fullgraph=True, backend=BACKEND)
    for batch in (2, 3, 5):
        assert_same_step(compiled, block, step_inputs(batch))


def test_compile_packing_and_flash_attention():
    def run(codes, scales, q, cache, ends):
        q = cubinet.gemm(q, cubinet.pack(codes, scales, format="int8", dtype=q.dtype))
        q = flash_attn_varlen_func(q, q, q, ends, ends, 5, 5, causal=True)[None]
        return flash_attn_with_kvcache(q, cache[0], cache[1], q, q, cache_seqlens=3, causal=True)

    inputs = (
        whole(100, 64, 64).char(),
        uniform(64) / 500,
        normal(5, 2, 64),
        normal(2, 1, 16, 2, 64),
        ints([0, 5]),
    )
    assert_same_step(torch.compile(run, fullgraph=True, backend=BACKEND), run, inputs)


@pytest.mark.parametrize(
    "options",
    [{}, {"pre_dispatch": True}, {"tracing_mode": "fake", "_allow_non_fake_inputs": True}],
)
def test_make_fx_records_the_launches(options):
    block, inputs = Block(), step_inputs()
    block(*inputs)
    assert_same_step(make_fx(block, **options)(*inputs), block, step_inputs())


def test_export_records_the_launches():
    block = Block()
    assert_same_step(torch.export.export(block, step_inputs()).module(), block, step_inputs())


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused():
    block, inputs = Block(), step_inputs()
    block(*inputs)
    with pytest.raises(NotImplementedError, match="jit.trace"):
        torch.jit.trace(block, inputs)


def test_a_compiled_backward_pass_raises():
    x, *others = step_inputs()
    y = torch.compile(Block(), fullgraph=True, backend="aot_eager")(x.requires_grad_(), *others)
    with pytest.raises(NotImplementedError, match="backward"):
        y.sum().backward()


@needs_gpu
def test_compile_with_cuda_graphs():
    block, inputs = Block(), step_inputs()
    for tensor in inputs:
        torch._dynamo.mark_static_address(tensor)
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead", dynamic=False)
    for _ in range(4):
        inputs[0].normal_()
        assert_same_step(compiled, block, inputs)


@needs_gpu
def test_a_graph_follows_its_inputs():
    cubinet.preload()
    block, inputs, graph = Block(), step_inputs(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = block(*inputs)
    for _ in range(3):
        for tensor, fresh in zip(inputs, step_inputs(), strict=True):
            tensor.copy_(fresh)
        assert_same_step(lambda *_: (graph.replay(), out)[1], block, inputs)


@needs_gpu
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_and_streams_share_no_workspace(own_streams):
    def serve(inputs):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else torch.cuda.default_stream()):
            return [cubinet.attention(*inputs) for _ in range(200)]

    requests = [
        (normal(1, 8, 128), normal(1, 8192, 2, 128), normal(1, 8192, 2, 128), ints([8192]))
        for _ in range(4)
    ]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(serve, requests))
    torch.cuda.synchronize()
    for (q, k, v, _), outs in zip(requests, results, strict=True):
        assert_close(torch.cat(outs), attend(q, k[0], v[0])[0].expand(200, -1, -1))


NEW_THREAD = """
import concurrent.futures, torch, cubinet
q, k = (torch.randn(shape, device="cuda").half() for shape in [(1, 4, 64), (1, 9, 2, 64)])
lengths, out = torch.tensor([9], device="cuda").int(), torch.empty_like(q)
wanted = cubinet.attention(q, k, k, lengths, out=out).clone()
out.zero_()
threads = concurrent.futures.ThreadPoolExecutor()
threads.submit(cubinet.attention, q, k, k, lengths, out=out).result()
assert torch.equal(out, wanted)
"""


@needs_gpu
def test_a_new_thread_with_expandable_segments():
    settings = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    subprocess.run([sys.executable, "-c", NEW_THREAD], env=settings, check=True)


@needs_gpu
def test_a_new_kernel_waits_for_no_other_stream():
    q, k, lengths, other = (
        normal(1, 3, 512),
        normal(1, 9, 1, 512).to(torch.int8),
        ints([9]),
        torch.cuda.Stream(),
    )
    cubinet.quantize(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(other):
        torch.cuda._sleep(1_000_000_000)
    cubinet.attention(q, k, k, lengths, out=q)
    assert not other.query()
    torch.cuda.synchronize()


@needs_gpu
def test_a_call_waits_for_its_own_stream():
    q, k, v, lengths = normal(1, 8, 128), normal(1, 64, 2, 128), normal(1, 64, 2, 128), ints([0])
    cubinet.attention(q, k, v, lengths)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = cubinet.attention(q, k, v, lengths.fill_(64))
    torch.cuda.synchronize()
    assert_close(out, attend(q, k[0], v[0])[0])


def test_dependent_launches_keep_the_bits():
    """Each call reads what the one before it wrote, the weights included."""
    codes, scales = whole(256, 512, 128).byte(), uniform(2, 512) / 80
    w, w_scales = (normal(256, 256) * 50).to(E4M3), uniform(2, 2) / 500
    x, k, v, lengths = step_inputs()

    def step(**flag):
        caches = k.clone(), v.clone(), lengths
        new = cubinet.gemm(x, cubinet.pack(codes, scales, **flag), **flag)
        q = cubinet.cache_write(*new.unflatten(-1, (8, 64)).split([4, 2, 2], 1), *caches, **flag)
        part, lse = cubinet.attention(q, *caches, return_lse=True, **flag)
        out, _ = cubinet.merge([part, part], [lse, lse], **flag)
        values, x_scales = cubinet.quantize(out.flatten(1), **flag)
        return cubinet.gemm(values, w, w_scales=w_scales, x_scales=x_scales, **flag)

    assert torch.equal(step(dependent_launch=True), step())
