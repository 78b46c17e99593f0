"""Scratch memory, from torch's allocator."""

import threading

import torch
from torch import Tensor

from cubinet.ops import _gpu

_MOST_KEPT_BYTES = 32 << 20


class _Kept(threading.local):
    def __init__(self) -> None:
        self.by_stream: dict[tuple[int, int], tuple[int, tuple[int, Tensor]]] = {}


_kept = _Kept()


def find_workspace(size: int, ordinal: int, stream: int, may_keep: bool) -> tuple[int, Tensor]:
    """Its address, and the tensor to hold on to until the launch.

    Calls of one thread on one stream follow each other, so they share one. A graph may be replayed
    on any stream, so each call in it has its own.
    """
    may_keep = may_keep and size <= _MOST_KEPT_BYTES and not _gpu.is_capturing()
    if may_keep and (kept := _kept.by_stream.get((ordinal, stream))) and kept[0] >= size:
        return kept[1]
    tensor = torch.empty(size, dtype=torch.uint8, device=_gpu.DEVICE_TYPE)
    workspace = tensor.data_ptr(), tensor
    if may_keep:
        _kept.by_stream[ordinal, stream] = size, workspace
    return workspace
