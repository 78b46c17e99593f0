"""The way from tensors to a launch, for every operator.

Shapes, strides and options repeat from call to call. So each combination is checked and turned
into a struct once; a warm call copies that, and writes the addresses into it.
"""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from inspect import signature
from operator import itemgetter
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops import _gpu
from cubinet.ops._description import Description
from cubinet.ops._workspace import find_workspace

_MOST_TEMPLATES = 512

_LIBRARY = torch.library.Library("cubinet", "DEF")
_TAGS = tuple(getattr(torch.Tag, tag) for tag in ("needs_fixed_stride_order", "pt2_compliant_tag"))

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}

# The arguments that are not tensors, by name.
Options = SimpleNamespace

# In place of a tensor: a result, for the operator to allocate.
NEW = ...

# Gives the shape, dtype and perhaps strides of each result that may be NEW, by its name.
Results = Callable[[], dict[str, tuple[Any, ...]]]


class _Template(NamedTuple):
    pick_given: Callable[[Any], tuple[Tensor, ...]]
    pick_others: Callable[[Any], tuple[object, ...]]
    others: tuple[object, ...]  # each None or NEW
    recognises: Callable[..., bool]
    allocators: list[Callable[[], Tensor]]
    copy_struct: Callable[[], Any] | None  # None if there is no work
    words: list[int]  # for the addresses of the given tensors, the new ones and the workspace
    ordinal: int
    workspace_bytes: int
    blanks: list[tuple[int, float]]  # among the given and the new tensors


def _picker(places: list[int]) -> Callable[[Any], Any]:
    """Of a tuple's items, as a tuple."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _workspace_bytes(name: str, description: Description, ordinal: int) -> int:
    device, plan = capi.sized(capi.Device), capi.sized(capi.Plan)
    capi.check(capi.library.cubinet_device_query(ordinal, ctypes.byref(device)))
    match = getattr(capi.library, f"cubinet_{name}_match")
    capi.check(match(ctypes.byref(description.args), ctypes.byref(device), ctypes.byref(plan)))
    return int(plan.workspace_bytes)


def _schema_type(annotation: Any) -> str:
    """A union stands for its first type that the dispatcher knows."""
    kinds = get_args(annotation) or (annotation,)
    name = next(_SCHEMA_TYPES[kind] for kind in kinds if kind in _SCHEMA_TYPES)
    return name + "?" * (NoneType in kinds)


def parameters_of(function: Callable[..., object]) -> dict[str, Any]:
    return {name: p.annotation for name, p in signature(function).parameters.items()}


class Operator:
    """Defines torch.ops.cubinet.NAME, which returns nothing: its results are among its arguments.

    `parameters` has the type of each by its name; the op takes the tensors first. `written` names
    those that it writes. describe(description, options) fills the struct.
    """

    def __init__(
        self,
        name: str,
        struct: Any,
        parameters: dict[str, Any],
        written: str,
        describe: Callable[[Description, Options], None],
        function: Callable[[Any, int], int] | None = None,
    ) -> None:
        self._name, self._struct, self._describe = name, struct, describe
        self._function = function or getattr(capi.library, f"cubinet_{name}")
        types = {name: _schema_type(annotation) for name, annotation in parameters.items()}
        self._names = [name for name in types if types[name].startswith("Tensor")]
        self._option_names = [name for name in types if name not in self._names]
        self._first_required = [types[name] for name in self._names].index("Tensor")
        self._templates: dict[object, _Template] = {}
        self._latest: dict[object, _Template] = {}
        schema = [
            f"Tensor(a{i}!)? {name}" if name in written.split() else f"Tensor? {name}"
            for i, name in enumerate(self._names)
        ] + [f"{types[name]} {name}" for name in self._option_names]
        _LIBRARY.define(f"{name}({', '.join(schema)}) -> ()", tags=_TAGS)
        _LIBRARY.impl(name, self._run_op, "CompositeExplicitAutograd")
        torch.library.register_fake(f"cubinet::{name}", lambda *arguments: None, lib=_LIBRARY)
        self._op = getattr(torch.ops.cubinet, name).default

    def run(
        self,
        tensors: tuple[Any, ...],
        options: tuple[object, ...],
        results: Results,
        from_op: bool = False,
    ) -> list[Tensor]:
        """Takes both in the order of `parameters`, and returns the tensors that were NEW."""
        if not from_op and (torch.compiler.is_compiling() or _gpu.is_intercepted()):
            new = self._allocate(tensors, results)
            inputs = [new.get(name, t) for name, t in zip(self._names, tensors, strict=True)]
            self._op(
                *[t.detach() if t is not None and t.requires_grad else t for t in inputs], *options
            )
            return list(new.values())

        template = self._latest.get(options)
        if (
            template is None
            or template.pick_others(tensors) != template.others
            or not template.recognises(*(given := template.pick_given(tensors)))
        ):
            template = self._latest[options] = self._find(tensors, options, results)
            given = template.pick_given(tensors)
        _, _, _, _, allocators, copy_struct, words, ordinal, workspace_bytes, blanks = template
        if ordinal != _gpu.current_device():
            with _gpu.on_device(ordinal):
                return self.run(tensors, options, results, from_op)
        made = [allocate() for allocate in allocators]
        if copy_struct is None:
            for place, value in blanks:
                (*given, *made)[place].fill_(value)
            return made
        struct, stream = copy_struct(), _gpu.current_stream(ordinal)
        if workspace_bytes:
            # A compiled graph may own the allocator's pool, in which nothing may outlive it.
            struct[words[-1]], _kept_until_launch = find_workspace(
                workspace_bytes, ordinal, stream, not from_op
            )
        for word, tensor in zip(words, (*given, *made)):  # noqa: B905, since the keyword takes time
            struct[word] = tensor.data_ptr()
        if status := self._function(struct, stream):
            capi.check(status)
        return made

    def _run_op(self, *arguments: Any) -> None:
        self.run(arguments[: len(self._names)], arguments[len(self._names) :], dict, True)

    def _allocate(self, tensors: tuple[Any, ...], results: Results) -> dict[str, Tensor]:
        new = {}
        for name, tensor in zip(self._names, tensors, strict=True):
            if tensor is NEW:
                shape, dtype, *strides = results()[name]
                model = tensors[self._first_required]
                allocate = model.new_empty_strided if strides else model.new_empty
                new[name] = allocate(shape, *strides, dtype=dtype)
        return new

    def _check_types(self, tensors: tuple[Any, ...]) -> None:
        if tensors[self._first_required] is None:
            raise TypeError(f"{self._names[self._first_required]} is None, but this call needs it")
        for name, tensor in zip(self._names, tensors, strict=True):
            if not (tensor is None or tensor is NEW or isinstance(tensor, Tensor)):
                raise TypeError(f"{name} is of type {type(tensor).__name__}; it must be a tensor")

    def _find(
        self, tensors: tuple[Any, ...], options: tuple[object, ...], results: Results
    ) -> _Template:
        try:
            key = (
                options,
                *[
                    t
                    if t is None or t is NEW
                    else (type(t), t.shape, t.stride(), t.dtype, t.device)
                    for t in tensors
                ],
            )
        except AttributeError:
            self._check_types(tensors)
            raise
        template = self._templates.get(key)
        if template is None:
            if len(self._templates) >= _MOST_TEMPLATES:
                self._templates.clear()
                self._latest.clear()
            template = self._templates[key] = self._prepare(tensors, options, results)
        return template

    def _prepare(
        self, tensors: tuple[Any, ...], options: tuple[object, ...], results: Results
    ) -> _Template:
        self._check_types(tensors)
        named = dict(zip(self._option_names, options, strict=True))
        for name, option in named.items():
            if isinstance(option, Tensor):
                raise TypeError(f"{name} is a tensor; it must be a plain value")
        given = {
            name: t for name, t in zip(self._names, tensors, strict=True) if isinstance(t, Tensor)
        }
        new = self._allocate(tensors, results)
        call = Description(self._struct, given | new)
        self._describe(call, Options(**named))
        args, ordinal = call.args, call.device.index or 0
        if not _gpu.is_capturing():
            _preload_once(ordinal)
        words, workspace_bytes = [call.words[name] for name in call.tensors], 0
        if hasattr(args, "workspace") and not call.is_empty:
            workspace_bytes = args.workspace_bytes = _workspace_bytes(self._name, call, ordinal)
            words.append(self._struct.workspace.offset // 8)
        copy = partial((ctypes.c_uint64 * (ctypes.sizeof(args) // 8)).from_buffer_copy, bytes(args))
        pick_others = _picker([i for i, name in enumerate(self._names) if name not in given])
        return _Template(
            _picker([self._names.index(name) for name in given]),
            pick_others,
            pick_others(tensors),
            _gpu.recogniser(list(given.values())),
            [_gpu.allocator(tensor) for tensor in new.values()],
            None if call.is_empty else copy,
            words,
            ordinal,
            workspace_bytes,
            [(i, call.blanks[name]) for i, name in enumerate(call.tensors) if name in call.blanks],
        )


@cache
def _preload_once(ordinal: int) -> None:
    """Loading a kernel may wait for every stream, so only a GPU's first call does that."""
    with _gpu.on_device(ordinal):
        preload()


def preload(pattern: str | None = None) -> None:
    """Loads kernels now, so that no later call has to.

    Args:
        pattern: A glob over their names; None for all.
    """
    _gpu.start_context()
    stream = _gpu.current_stream(_gpu.current_device())
    capi.check(capi.library.cubinet_preload(None if pattern is None else pattern.encode(), stream))
