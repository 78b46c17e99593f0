"""What needs no torch: the structs, and the table."""

import ctypes
import subprocess
import sys
from pathlib import Path

import pytest

import cubinet
from cubinet import capi


def c_type(kind):
    if issubclass(kind, ctypes.Structure):
        return kind.__name__
    if issubclass(kind, ctypes.Array):
        return c_type(kind._type_) + " *"
    names = {
        "i": "int32_t",
        "I": "uint32_t",
        "l": "int64_t",
        "L": "uint64_t",
        "f": "float",
        "c": "char",
    }
    return names.get(kind._type_)


def test_structs_and_constants_are_those_of_the_headers():
    checks = []
    for name, value in vars(capi).items():
        if isinstance(value, int) and name[0].isupper():
            checks.append(f"CUBINET_{name} == {value}")
        if isinstance(value, type) and issubclass(value, ctypes.Structure):
            struct = value.__name__
            checks.append(f"sizeof({struct}) == {ctypes.sizeof(value)}")
            assert sum(ctypes.sizeof(kind) for _, kind in value._fields_) == ctypes.sizeof(value)
            for field, kind in value._fields_:
                member = f"(({struct} *)0)->{field}"
                checks.append(f"offsetof({struct}, {field}) == {getattr(value, field).offset}")
                if c_type(kind):
                    checks.append(f"_Generic({member}, {c_type(kind)}: 1, default: 0)")
                else:
                    checks.append(f"_Generic(1 ? {member} : (void *)1, void *: 1, const void *: 1)")
    assert len(checks) > 400
    source = "#include <cubinet/cubinet.h>\n" + "".join(
        f'_Static_assert({c}, "{c}");\n' for c in checks
    )
    headers = Path(cubinet.__file__).parent / "include"
    command = ["cc", "-Werror", "-fsyntax-only", "-I", headers, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_listing_and_matching_import_no_torch():
    code = "import cubinet, sys; cubinet.list_kernels(); cubinet.match('gemm')"
    code += "; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_table():
    rows = cubinet.list_kernels(op="decode", kv_dtype="fp8", head_dim=96)
    assert rows and all(row["kv_dtype"] == "e4m3" for row in rows)
    assert cubinet.match("attention", kv_dtype="fp8", head_dim=96, portable=True)["kernel"] in rows
    with pytest.raises(cubinet.Error, match="head_dim 7"):
        cubinet.match("attention", head_dim=7)
    with pytest.raises(ValueError, match="colour"):
        cubinet.list_kernels(colour="red")
    with pytest.raises(cubinet.Error, match=r"\$\(x\) --help"):
        cubinet.match("gemm", kernel="$(x) --help")
