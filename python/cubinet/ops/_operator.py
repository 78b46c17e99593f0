"""The way from tensors to a launch, for every operator.

Layouts and options repeat from call to call. So each combination is checked and turned into a
struct once, as a template. A serving step changes only counts, of tokens and requests, which are
filled in for the step's first call. A warm call copies the result and writes the addresses into it.
"""

import ctypes
from collections.abc import Callable, Container
from ctypes import addressof, byref
from dataclasses import dataclass
from functools import cache, partial
from inspect import signature
from operator import attrgetter, itemgetter
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops import _gpu
from cubinet.ops._description import Description, common_device
from cubinet.ops._workspace import find_workspace

_MOST_TEMPLATES = 512
_PLAN_BYTES = ctypes.sizeof(capi.Plan)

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


class Counts(NamedTuple):
    """What may change without a new template. fill(description, *bounds) checks and sets it."""

    rows: str = ""  # the tensors whose first axis may
    loose: str = ""  # those whose whole shape and strides may
    bounds: str = ""  # options
    fill: Callable[..., None] = lambda call: None


@dataclass(slots=True)
class _Call:
    sizes: object  # what it was counted for
    allocators: list[Callable[[], Tensor]]
    copy_struct: Callable[[], Any] | None  # None if there is no work
    workspace_bytes: int
    blanks: list[tuple[int, float]]  # among the given and the new tensors


@dataclass(slots=True)
class _Template:
    pick_given: Callable[[Any], tuple[Tensor, ...]]
    pick_others: Callable[[Any], tuple[object, ...]]
    others: tuple[object, ...]  # each None or NEW
    recognises: Callable[..., bool]
    pick_counted: Callable[[Any], tuple[Tensor, ...]]
    pick_loose: Callable[[Any], tuple[Tensor, ...]]
    names: list[str]  # of the given tensors, and then the new ones
    new_strides: dict[str, tuple[int, ...]]
    args: Any
    words: list[int]  # for the addresses of those tensors, and the workspace
    device: torch.device
    ordinal: int
    facts: int  # the address of the device's
    latest: _Call


_shape_of = attrgetter("shape")


def _picker(places: list[int]) -> Callable[[Any], Any]:
    """Of a tuple's items, as a tuple."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


@cache
def device_facts(ordinal: int) -> Any:
    device = capi.sized(capi.Device)
    capi.check(capi.library.cubinet_device_query(ordinal, byref(device)))
    return device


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
    those that it writes. describe(description, options) fills the struct, but for its `counts`.
    """

    def __init__(
        self,
        name: str,
        struct: Any,
        parameters: dict[str, Any],
        written: str,
        describe: Callable[[Description, Options], None],
        counts: Counts = Counts(),  # noqa: B008, since it is immutable
        function: Callable[[Any, int], int] | None = None,
    ) -> None:
        self._struct, self._describe, self._fill = struct, describe, counts.fill
        self._rows, self._loose = counts.rows.split(), counts.loose.split()
        self._words = ctypes.c_uint64 * (ctypes.sizeof(struct) // 8)
        self._match = (
            getattr(capi.library, f"cubinet_{name}_match") if hasattr(struct, "workspace") else None
        )
        self._function = function or getattr(capi.library, f"cubinet_{name}")
        types = {name: _schema_type(annotation) for name, annotation in parameters.items()}
        self._names = [name for name in types if types[name].startswith("Tensor")]
        bounds = counts.bounds.split()
        self._option_names = [name for name in types if name not in self._names + bounds]
        self._first_required = [types[name] for name in self._names].index("Tensor")
        self._templates: dict[object, _Template] = {}
        self._latest: dict[object, _Template] = {}
        schema = [
            f"Tensor(a{i}!)? {name}" if name in written.split() else f"Tensor? {name}"
            for i, name in enumerate(self._names)
        ] + [f"{types[name]} {name}" for name in self._option_names + bounds]
        _LIBRARY.define(f"{name}({', '.join(schema)}) -> ()", tags=_TAGS)
        _LIBRARY.impl(name, self._run_op, "CompositeExplicitAutograd")
        torch.library.register_fake(f"cubinet::{name}", lambda *arguments: None, lib=_LIBRARY)
        self._op = getattr(torch.ops.cubinet, name).default

    def run(
        self,
        tensors: tuple[Any, ...],
        options: tuple[object, ...],
        results: Results,
        bounds: tuple[int, ...] = (),
        from_op: bool = False,
    ) -> list[Tensor]:
        """Takes each in the order of `parameters`, and returns the tensors that were NEW."""
        if not from_op and (torch.compiler.is_compiling() or _gpu.is_intercepted()):
            new = self._allocate(tensors, results)
            inputs = [new.get(name, t) for name, t in zip(self._names, tensors, strict=True)]
            detached = [t.detach() if t is not None and t.requires_grad else t for t in inputs]
            self._op(*detached, *options, *bounds)
            return list(new.values())

        template = self._latest.get(options)
        if (
            template is None
            or template.pick_others(tensors) != template.others
            or not template.recognises(*(given := template.pick_given(tensors)))
        ):
            template = self._latest[options] = self._find(tensors, options, results)
            given = template.pick_given(tensors)
        ordinal, words = template.ordinal, template.words
        if ordinal != _gpu.current_device():
            with _gpu.on_device(ordinal):
                return self.run(tensors, options, results, bounds, from_op)
        sizes = (
            bounds,
            *map(_shape_of, template.pick_counted(tensors)),
            *map(Tensor.stride, template.pick_loose(tensors)),
        )
        call = template.latest
        if call.sizes == sizes:
            made = [allocate() for allocate in call.allocators]
        else:
            call, made = self._count(template, sizes, given, results, bounds)
        if call.copy_struct is None:
            for place, value in call.blanks:
                (*given, *made)[place].fill_(value)
            return made
        struct, stream = call.copy_struct(), _gpu.current_stream(ordinal)
        if call.workspace_bytes:
            # A compiled graph may own the allocator's pool, in which nothing may outlive it.
            struct[words[-1]], _kept_until_launch = find_workspace(
                call.workspace_bytes, ordinal, stream, not from_op
            )
        for word, tensor in zip(words, (*given, *made)):  # noqa: B905, since the keyword takes time
            struct[word] = tensor.data_ptr()
        if status := self._function(struct, stream):
            capi.check(status)
        return made

    def _run_op(self, *arguments: Any) -> None:
        tensors = len(self._names)
        options = tensors + len(self._option_names)
        self.run(arguments[:tensors], arguments[tensors:options], dict, arguments[options:], True)

    def _count(
        self,
        template: _Template,
        sizes: object,
        given: tuple[Tensor, ...],
        results: Results,
        bounds: tuple[int, ...],
    ) -> tuple[_Call, list[Tensor]]:
        """Also returns the new tensors of this first call."""
        allocators, made, names = [], [], template.names
        if template.new_strides:
            wanted = results()
            for name, usual in template.new_strides.items():
                shape, dtype, *strides = wanted[name]
                steps = strides[0] if strides else usual
                allocators.append(_gpu.allocator(shape, steps, dtype, template.device))
            made = [allocate() for allocate in allocators]
        args = self._struct.from_buffer_copy(template.args)
        call = Description(args, dict(zip(names, (*given, *made))))  # noqa: B905
        self._fill(call, *bounds)
        if call.is_empty:
            blanks = [(i, call.blanks[name]) for i, name in enumerate(names) if name in call.blanks]
            counted = _Call(sizes, allocators, None, 0, blanks)
        else:
            workspace_bytes = 0
            if self._match is not None:
                plan = capi.Plan(_PLAN_BYTES)
                if status := self._match(addressof(args), template.facts, addressof(plan)):
                    capi.check(status)
                workspace_bytes = args.workspace_bytes = plan.workspace_bytes
            copy = partial(self._words.from_buffer_copy, args)
            counted = _Call(sizes, allocators, copy, workspace_bytes, [])
        template.latest = counted
        return counted, made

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

    def _layout_of(self, name: str, tensor: Tensor) -> tuple[list[int | None], list[int | None]]:
        """Its shape and strides, with None for what may change.

        The stride of a single row means nothing, so a template made from one serves only its like.
        """
        shape, strides = [*tensor.shape], [*tensor.stride()]
        if name in self._loose:
            return [None] * len(shape), [None] * len(shape)
        if name in self._rows and shape and shape[0] > 1:
            shape[0] = None
        return shape, strides

    def _find(
        self, tensors: tuple[Any, ...], options: tuple[object, ...], results: Results
    ) -> _Template:
        key: list[object] = [options]
        try:
            for name, t in zip(self._names, tensors, strict=True):
                if t is None or t is NEW:
                    key.append(t)
                else:
                    shape, strides = self._layout_of(name, t)
                    key.append((type(t), t.dtype, t.device, *shape, *strides))
        except AttributeError:
            self._check_types(tensors)
            raise
        template = self._templates.get(tuple(key))
        if template is None:
            if len(self._templates) >= _MOST_TEMPLATES:
                self._templates.clear()
                self._latest.clear()
            template = self._templates[tuple(key)] = self._prepare(tensors, options, results)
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
        device = common_device(given | new)
        call = Description(capi.sized(self._struct), given | new)
        self._describe(call, Options(**named))
        call.args.flags |= bool(named["dependent_launch"]) * capi.DEPENDENT_LAUNCH
        if not _gpu.is_capturing():
            _preload_once(device.index or 0)
        words = [call.words[name] for name in call.tensors]
        if self._match is not None:
            words.append(self._struct.workspace.offset // 8)

        def picker(names: Container[str]) -> Callable[[Any], Any]:
            return _picker([self._names.index(name) for name in given if name in names])

        pick_others = _picker([i for i, name in enumerate(self._names) if name not in given])
        return _Template(
            pick_given=picker(given),
            pick_others=pick_others,
            others=pick_others(tensors),
            recognises=_gpu.recogniser(
                list(given.values()), [self._layout_of(*item) for item in given.items()]
            ),
            pick_counted=picker(self._rows + self._loose),
            pick_loose=picker(self._loose),
            names=list(call.tensors),
            new_strides={name: tensor.stride() for name, tensor in new.items()},
            args=call.args,
            words=words,
            device=device,
            ordinal=device.index or 0,
            facts=addressof(device_facts(device.index or 0)),
            latest=_Call(None, [], None, 0, []),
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
