"""The way from tensors to a launch, for every operator.

Shapes, strides and options repeat from call to call. So each combination is checked and turned
into a struct once; a warm call copies that, and writes the addresses into it.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops import _gpu
from cubinet.ops._description import Description

_MOST_TEMPLATES = 512
_MOST_KEPT_BYTES = 32 << 20

_LIBRARY = torch.library.Library("cubinet", "DEF")
_TAGS = tuple(getattr(torch.Tag, tag) for tag in ("needs_fixed_stride_order", "pt2_compliant_tag"))

Tensors = tuple[Tensor | None, ...]


class _Template(NamedTuple):
    copy: Callable[[bytes], Any]
    struct: bytes
    pointers: list[tuple[int, int]]
    device: torch.device
    ordinal: int
    workspace_word: int
    workspace_bytes: int


class _Workspaces(threading.local):
    """Calls of one thread on one stream follow each other, so they can share a workspace."""

    def __init__(self) -> None:
        self.kept: dict[tuple[int, int], tuple[int, int, Tensor]] = {}

    def address(self, template: _Template, stream: int) -> int:
        kept = self.kept.get((template.ordinal, stream))
        if kept is None or kept[1] < template.workspace_bytes:
            tensor = _allocate(template)
            kept = self.kept[template.ordinal, stream] = tensor.data_ptr(), tensor.numel(), tensor
        return kept[0]


_workspaces = _Workspaces()


def _allocate(template: _Template) -> Tensor:
    return torch.empty(template.workspace_bytes, dtype=torch.uint8, device=template.device)


def _workspace_bytes(name: str, description: Description, ordinal: int) -> int:
    device, plan = capi.sized(capi.Device), capi.sized(capi.Plan)
    capi.check(capi.library.cubinet_device_query(ordinal, ctypes.byref(device)))
    match = getattr(capi.library, f"cubinet_{name}_match")
    capi.check(match(ctypes.byref(description.args), ctypes.byref(device), ctypes.byref(plan)))
    return int(plan.workspace_bytes)


class Operator:
    """Defines torch.ops.cubinet.NAME, which returns nothing: its results are among its arguments.

    In `tensors`, a name ends in ! if the tensor is written. describe(description, *options) fills
    the struct.
    """

    def __init__(
        self,
        name: str,
        struct: Any,
        tensors: str,
        options: str,
        describe: Callable[..., None],
        function: Callable[[Any, int], int] | None = None,
    ) -> None:
        self._name, self._struct, self._describe = name, struct, describe
        self._function = function or getattr(capi.library, f"cubinet_{name}")
        self._names = tensors.replace("!", "").split()
        self._templates: dict[object, _Template] = {}
        parameters = [
            f"Tensor(a{i}!)? {word[:-1]}" if word.endswith("!") else f"Tensor? {word}"
            for i, word in enumerate(tensors.split())
        ]
        _LIBRARY.define(f"{name}({', '.join(parameters)}, {options}) -> ()", tags=_TAGS)
        _LIBRARY.impl(name, self._run_op, "CompositeExplicitAutograd")
        torch.library.register_fake(f"cubinet::{name}", lambda *arguments: None, lib=_LIBRARY)
        self._op = getattr(torch.ops.cubinet, name).default

    def __call__(self, tensors: Tensors, options: tuple[object, ...]) -> None:
        if torch.compiler.is_compiling():
            inputs = [t.detach() if t is not None and t.requires_grad else t for t in tensors]
            self._op(*inputs, *options)
        else:
            self._launch(tensors, options, True)

    def _run_op(self, *arguments: Any) -> None:
        # A compiled graph may own the allocator's pool, in which nothing may outlive it.
        self._launch(arguments[: len(self._names)], arguments[len(self._names) :], False)

    def _prepare(self, tensors: Tensors, options: tuple[object, ...]) -> _Template | None:
        description = Description(self._struct, dict(zip(self._names, tensors, strict=True)))
        self._describe(description, *options)
        args = description.args
        if description.is_empty:
            return None
        ordinal = description.device.index or 0
        word = workspace_bytes = 0
        if hasattr(args, "workspace"):
            workspace_bytes = args.workspace_bytes = _workspace_bytes(
                self._name, description, ordinal
            )
            word = self._struct.workspace.offset // 8
        pointers = [(self._names.index(name), word) for name, word in description.pointers]
        copy = (ctypes.c_uint64 * (ctypes.sizeof(args) // 8)).from_buffer_copy
        return _Template(
            copy, bytes(args), pointers, description.device, ordinal, word, workspace_bytes
        )

    def _launch(self, tensors: Any, options: tuple[object, ...], may_keep_workspace: bool) -> None:
        try:
            key = (
                options,
                *[t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors],
            )
            template: _Template | None = self._templates[key]
        except (KeyError, AttributeError):
            template = None
        if template is None:
            template = self._prepare(tensors, options)
            if template is None:
                return
            if len(self._templates) >= _MOST_TEMPLATES:
                self._templates.clear()
            self._templates[key] = template

        copy, struct, pointers, _, ordinal, workspace_word, workspace_bytes = template
        if ordinal != _gpu.current_device():
            with _gpu.on_device(ordinal):
                return self._launch(tensors, options, may_keep_workspace)
        stream = _gpu.current_stream(ordinal)
        words = copy(struct)
        for index, word in pointers:
            words[word] = tensors[index].data_ptr()
        if workspace_bytes:
            if (
                may_keep_workspace
                and workspace_bytes <= _MOST_KEPT_BYTES
                and not _gpu.is_capturing()
            ):
                words[workspace_word] = _workspaces.address(template, stream)
            else:
                workspace = _allocate(template)
                words[workspace_word] = workspace.data_ptr()
        if status := self._function(words, stream):
            capi.check(status)


def preload(pattern: str | None = None) -> None:
    """Loads the kernels whose names match a glob, or all, so that no later call has to."""
    _gpu.start_context()
    stream = _gpu.current_stream(_gpu.current_device())
    capi.check(capi.library.cubinet_preload(None if pattern is None else pattern.encode(), stream))
