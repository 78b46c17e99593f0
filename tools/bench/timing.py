"""The method of tools/check/timing.c, for calls made through PyTorch."""

import importlib
import importlib.metadata
import importlib.util
import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatch
from typing import Any, TypeVar

import torch

ROTATION_BYTES = 512 << 20
MOST_COPIES = 1024
FEWEST_CALLS = 12
REPLAYS = 9

Call = Callable[[], torch.Tensor]
Peer = TypeVar("Peer")


def noise(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(dtype)


def copies_for(size: int) -> int:
    """How many sets of buffers to rotate over, so that none is still in L2 when its turn comes."""
    return min(max(math.ceil(ROTATION_BYTES / size), 2), MOST_COPIES)


def time_calls(calls: Sequence[Call]) -> float:
    """Microseconds for one call: the median over replays of a graph that makes each in turn."""
    count = math.ceil(FEWEST_CALLS / len(calls)) * len(calls)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(count):
            calls[i % len(calls)]()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = [events[i].elapsed_time(events[i + 1]) for i in range(REPLAYS)]
    return float(1e3 * statistics.median(milliseconds) / count)


def measure(
    prepare: Callable[[], Sequence[Call]], error_of: Callable[[torch.Tensor], float]
) -> dict[str, Any]:
    """A peer's time and the error of its first call, or the reason why it has none."""
    try:
        calls = prepare()
        error = error_of(calls[0]())
        if not error < 0.2:
            return {"reason": f"its result is wrong, with an error of {error:.2g}"}
        return {"us": time_calls(calls), "error": error}
    except Exception as failure:  # peers refuse a case with exceptions of every kind
        return {"reason": f"{type(failure).__name__}: {failure}".splitlines()[0][:200]}


def named(peers: Mapping[str, Peer], wanted: str) -> dict[str, Peer]:
    """Those whose names match a glob, in any case."""
    return {name: peer for name, peer in peers.items() if fnmatch(name.lower(), wanted.lower())}


def import_flashinfer(module: str) -> Any:
    """Imports one module without the package's __init__, which pulls in unrelated packages."""
    if "flashinfer" not in sys.modules:
        found = importlib.util.find_spec("flashinfer")
        if found is None:
            raise ModuleNotFoundError("flashinfer-python is not installed")
        sys.modules["flashinfer"] = importlib.util.module_from_spec(found)
    return importlib.import_module(f"flashinfer.{module}")


def versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__), "cuDNN": str(torch.backends.cudnn.version())}
    names = {"flashinfer-python": "FlashInfer", "vllm": "vLLM", "humming-kernels": "Humming"}
    for name, title in names.items():
        for package in importlib.metadata.distributions(name=name):
            found[title] = package.version
    return found
