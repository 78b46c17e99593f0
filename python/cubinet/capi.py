"""The C interface through ctypes, made from a description of the headers.

Constants have the headers' names less `CUBINET_`, and `cubinet_gemm_args` is `GemmArgs`.
"""

import ctypes
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


LIBRARY_PATH = str(Path(__file__).parent / "lib" / "libcubinet.so.0")

library = ctypes.CDLL(LIBRARY_PATH)

_types: dict[str, Any] = {"void": None, "const char *": ctypes.c_char_p}


def _ctype(text: str, of_field: bool = False) -> Any:
    """Only a field that points to a struct has a typed pointer."""
    if text in _types:
        return _types[text]
    if text.endswith("]"):
        item, _, count = text[:-1].partition("[")
        return _ctype(item.strip()) * int(count)
    if "*" not in text:
        return getattr(ctypes, f"c_{text}", None) or getattr(ctypes, f"c_{text[:-2]}")
    target = _types.get(text.removeprefix("const ").removesuffix(" *"))
    return ctypes.POINTER(target) if of_field and target else ctypes.c_void_p


def _declare(interface: dict[str, dict[str, Any]]) -> None:
    for name, value in interface["constants"].items():
        globals()[name.removeprefix("CUBINET_")] = value
    for name, members in interface["types"].items():
        if isinstance(members, str):
            _types[name] = _ctype(members)
            continue
        # Without a __dict__, a misspelt field raises.
        fields = [(field, _ctype(text, True)) for field, text in members.items()]
        _types[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
        globals()[name.removeprefix("cubinet_").title().replace("_", "")] = _types[name]
    for name, (result, *parameters) in interface["functions"].items():
        function = getattr(library, name)
        function.restype = _ctype(result)
        function.argtypes = [_ctype(text) for text in parameters if text != "void"]


_declare(json.loads(Path(__file__).with_name("interface.json").read_bytes()))


class Error(RuntimeError):
    """The library refused a call, or the driver failed. `status` is a `cubinet_status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[1])


def check(status: int) -> None:
    if status != 0:
        raise Error(status, library.cubinet_last_error().decode(errors="replace"))


def sized(struct: Any, **fields: object) -> Any:
    """A zeroed struct with its size, and these fields, set."""
    return struct(size=ctypes.sizeof(struct), **fields)
