"""What the library exports and imports, and that it keeps each release in tests/released/."""

import ctypes
import json
import re
import shutil

import pytest

from programs import LIBRARY, ROOT, edit, run, simulated, simulates

pytest.importorskip("pycparser")
from interface import describe  # noqa: E402

TODAY = describe(ROOT / "include")


@pytest.fixture(params=sorted((ROOT / "tests/released").iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


def interface_of(release):
    return json.loads((release / "interface.json").read_text())


def symbols(kind):
    lines = run("nm --dynamic --with-symbol-versions", kind, LIBRARY).splitlines()
    return dict(
        re.match(r"(\w+)@*(.*)", line.split()[-1]).groups() for line in lines if " A " not in line
    )


def test_exports_are_the_functions_of_the_headers():
    assert symbols("--defined-only").keys() == TODAY["functions"].keys()


def test_the_api_table_has_each_function_under_its_name():
    library = ctypes.CDLL(LIBRARY)
    library.cubinet_get_api.restype = ctypes.POINTER(ctypes.c_void_p)
    names = [f"cubinet_{member}" for member in list(TODAY["types"]["cubinet_api"])[2:]]
    assert {*names, "cubinet_get_api"} == TODAY["functions"].keys()
    addresses = [ctypes.cast(library[name], ctypes.c_void_p).value for name in names]
    assert library.cubinet_get_api(1)[1 : 1 + len(names)] == addresses


def test_only_the_c_library_is_needed():
    needed = set(re.findall(r"NEEDED.*\[(\w+)", run("readelf --dynamic", LIBRARY)))
    assert {"libc"} <= needed <= {"libc", "libdl", "libpthread", "ld"}


def test_it_cannot_exit_or_open_a_file_or_a_socket():
    imports = symbols("--undefined-only")
    barred = "_?exit|abort|f?open(64)?|creat|mk.*|socket|connect|fork|exec.*|system|popen"
    assert "dlopen" in imports and not [name for name in imports if re.fullmatch(barred, name)]


def broken(was, now):
    """Only a struct that starts with its size may grow, and only at its end."""

    def keeps(old, new):
        if not isinstance(old, dict) or new is None:
            return old == new
        return (
            list(old.items())
            == list(new.items())[: len(old) if next(iter(old)) == "size" else None]
        )

    return [
        name
        for kind in was
        for name in was[kind]
        if name != "CUBINET_API_VERSION" and not keeps(was[kind][name], now[kind].get(name))
    ]


def test_the_headers_only_grow(release):
    assert broken(interface_of(release), TODAY) == []


@pytest.mark.parametrize(
    ("header", "old", "new", "expected"),
    [
        ("gemm", "} cubinet_gemm_args;", "int added; } cubinet_gemm_args;", []),
        ("merge", "} cubinet_partial;", "int added; } cubinet_partial;", ["cubinet_partial"]),
        ("gemm", "float alpha;", "int32_t alpha;", ["cubinet_gemm_args"]),
        ("gemm", "int32_t sm_budget;", "int32_t budget;", ["cubinet_gemm_args"]),
        ("gemm", "uint64_t w_packing;", "int added; uint64_t w_packing;", ["cubinet_gemm_args"]),
        ("pack", "AWQ = 3", "AWQ = 5", ["CUBINET_LAYOUT_AWQ"]),
        ("core", "device_model(int32_t", "device_model(int64_t", ["cubinet_device_model"]),
        ("cubinet", "(*shutdown)", "(*stop)", ["cubinet_api"]),
    ],
)
def test_growth_passes_and_each_kind_of_break_is_noticed(tmp_path, header, old, new, expected):
    include = shutil.copytree(ROOT / "include", tmp_path / "include")
    edit(include / f"cubinet/{header}.h", old, new)
    assert broken(TODAY, describe(include)) == expected


def test_released_functions_keep_their_symbol_versions(release):
    versions = symbols("--defined-only")
    newest = max(versions[name] for name in interface_of(release)["functions"])
    assert newest == f"CUBINET_{release.name}"


def header_of(interface):
    lines = ["#include <stddef.h>", "#include <stdint.h>"]
    lines += [f"enum {{ {name} = {value} }};" for name, value in interface["constants"].items()]
    for name, kind in interface["types"].items():
        if isinstance(kind, dict):
            kind = (
                "struct {" + "".join(f"__typeof__({t}) {field};" for field, t in kind.items()) + "}"
            )
        lines.append(f"typedef __typeof__({kind}) {name};")
    return "\n".join(lines)


@simulates
def test_a_client_built_for_the_release_runs(release, tmp_path):
    (tmp_path / "cubinet").mkdir()
    (tmp_path / "cubinet/cubinet.h").write_text(header_of(interface_of(release)))
    for include in (tmp_path, "include"):
        run(
            "cc -std=c11 -Wall -Werror -I",
            include,
            release / "client.c",
            "-ldl",
            "-o",
            tmp_path / "client",
        )
        run(tmp_path / "client", LIBRARY, **simulated())
