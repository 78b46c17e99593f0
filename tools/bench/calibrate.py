"""Times every GEMM kernel and split-K on random shapes, for `fit`.

It needs the installed package. The output's first line has the GPU and the shapes. Each further
line has a kernel and, by the shape's index, its microseconds with 1, 2, ... parts of K.
"""

import argparse
import ctypes
import json
import math
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import cubinet
from bench.programs import GEMM_TIMINGS, Row
from bench.timing import noise
from cubinet import capi

# The weights, their group size and the activations, each as often as it needs shapes.
FORMATS = [
    *3 * [("int4", 128, "bf16"), ("int8", 0, "bf16"), ("nvfp4", 0, "bf16"), ("int4", 32, "bf16")],
    *5 * [("e4m3", 0, "e4m3"), ("bf16", 0, "bf16")],
    *2 * [("e4m3", 0, "bf16"), ("int8", 0, "int8")],
]
MOST_PARTS, CALLS, REPLAYS = 8, 8, 3


def random_shapes(count: int) -> Iterator[Row]:
    draws = random.Random(1)

    def spread(least: int, most: int) -> int:
        return round(math.exp(draws.uniform(math.log(least), math.log(most))))

    for i in range(count):
        weight, group_size, x = FORMATS[i % len(FORMATS)]
        n, k = 64 * spread(8, 448), 128 * spread(4, 128)
        shape = {"m": spread(1, min(4096, 2**36 // (n * k))), "n": n, "k": k}
        yield {"weight": weight, "group_size": group_size, "x": x, **shape}


def matrix(rows: int, columns: int, dtype: str) -> torch.Tensor:
    if dtype == "int8":
        return (40 * noise(rows, columns)).clamp(-128, 127).char()
    return noise(rows, columns, dtype=torch.float8_e4m3fn if dtype == "e4m3" else torch.bfloat16)


def is_packed(shape: Row) -> bool:
    return shape["weight"] not in ("e4m3", shape["x"])


def make_weights(shape: Row) -> torch.Tensor:
    weight, n, k = shape["weight"], shape["n"], shape["k"]
    if not is_packed(shape):
        return matrix(n, k, weight)
    codes = noise(n, k // (2 if weight == "int8" else 4))
    codes = codes.view(torch.int8 if weight == "int8" else torch.uint8)
    scales = noise(k // (shape["group_size"] or k), n)
    if weight == "nvfp4":
        scales = noise(n, k // 16).abs().to(torch.float8_e4m3fn)
    return cubinet.pack(codes, scales, format=weight).data


def gemm_request(shape: Row, scales: int) -> Any:
    """Without its matrices. `scales` is the address of all scales."""
    w_dtype, x_dtype = (getattr(capi, shape[key].upper()) for key in ("weight", "x"))
    common = {"dtype": capi.BF16, "w_dtype": w_dtype, "n": shape["n"], "k": shape["k"]}
    args = capi.sized(capi.GemmArgs, x_dtype=x_dtype, m=shape["m"], **common)
    if x_dtype == capi.E4M3:
        args.x_scales = capi.BlockScales(scales, 1, shape["m"])
    if w_dtype == capi.E4M3:
        args.w_scales = capi.BlockScales(scales, shape["k"] // 128, 1)
    if x_dtype == capi.INT8:
        args.x_scales = args.w_scales = capi.BlockScales(scales, 1, 0)
        args.flags = capi.GEMM_ROW_SCALES
    if not is_packed(shape):
        return args
    weights = capi.sized(capi.PackArgs, group_size=shape["group_size"], **common)
    packing = ctypes.byref(args, capi.GemmArgs.w_packing.offset)
    size = ctypes.byref(ctypes.c_size_t())
    capi.check(capi.library.cubinet_pack_query(ctypes.byref(weights), packing, size))
    return args


def time_graph(args: Any, copies: list[list[torch.Tensor]], eviction: torch.Tensor) -> float:
    """Each call has operands of its own, and a read of other memory drives them out of L2."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream().cuda_stream
    graph.capture_begin()
    for operands in copies:
        args.w, args.x, args.y = (operand.data_ptr() for operand in operands)
        capi.check(capi.library.cubinet_gemm(ctypes.byref(args), stream))
    graph.capture_end()
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPLAYS)]
    for start, end in pairs:
        eviction.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return float(1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs) / len(copies))


def time_shape(shape: Row, kernels: list[Row], device: Any, eviction: torch.Tensor) -> Row:
    m, n, k = shape["m"], shape["n"], shape["k"]
    w, x = make_weights(shape), matrix(m, k, shape["x"])
    copies = [[w.clone(), x.clone(), noise(m, n)] for _ in range(CALLS * (3 if m < 300 else 1))]
    scales, workspace = noise(k * max(m, n) // 128, dtype=torch.float32), noise(1 << 26)
    args, plan = gemm_request(shape, scales.data_ptr()), capi.sized(capi.Plan)
    args.workspace, args.workspace_bytes = workspace.data_ptr(), workspace.nbytes
    times: dict[str, list[float]] = {}
    for kernel in kernels:
        args.kernel_name = kernel["name"].encode()
        most_blocks = device.sm_count * (2 if kernel["method"] < 2 else 4)  # as plan.c has it
        for args.k_parts in range(1, MOST_PARTS + 1):
            if capi.library.cubinet_gemm_match(*map(ctypes.byref, (args, device, plan))):
                break
            if args.k_parts > 1 and math.prod(plan.launches[plan.main_launch].grid) > most_blocks:
                break
            us = round(time_graph(args, copies, eviction), 2)
            found = times.setdefault(kernel["name"], [])
            found.append(us)
            if us > 1.5 * min(found):
                break
    return times


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", type=int, default=390, help="how many to time")
    parser.add_argument("--output", type=Path, default=GEMM_TIMINGS)


def run(options: argparse.Namespace) -> None:
    device = capi.sized(capi.Device)
    capi.check(capi.library.cubinet_device_query(0, ctypes.byref(device)))
    kernels = [row for row in cubinet.list_kernels(sm=device.sm) if row["role"] == "gemm"]
    card = {"device": device.name.decode(), "sm": device.sm, "sm_count": device.sm_count}
    shapes = list(random_shapes(options.shapes))
    by_kernel: dict[str, dict[int, list[float]]] = {}
    with torch.cuda.stream(torch.cuda.Stream()):
        eviction = noise(1 << 27)
        for index, shape in enumerate(shapes):
            for name, us in time_shape(shape, kernels, device, eviction).items():
                by_kernel.setdefault(name, {})[index] = us
    lines = [card | {"shapes": shapes}, *sorted(by_kernel.items())]
    options.output.write_text("".join(json.dumps(x, separators=(",", ":")) + "\n" for x in lines))
