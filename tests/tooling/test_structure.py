"""What the tree's structure promises: how an operator is added, and what may include what."""

import ctypes
import graphlib
import json
import re
import shutil

import pytest

from programs import ROOT, SM, build, builds, copy_sources, cubinet, edit, run, simulated, simulates

VARIANTS = "toy_* attention_decode_bf16_kvbf16_d128_h?"
MEMBERS = """
  cubinet_status (*toy_match)(const cubinet_toy_args *, const cubinet_device *, cubinet_plan *);
  cubinet_status (*toy)(const cubinet_toy_args *, void *stream);
} cubinet_api;"""


@pytest.fixture(scope="module")
def toy_build(tmp_path_factory):
    sources = copy_sources(tmp_path_factory.mktemp("toy"))
    shutil.copytree(ROOT / "tests/tooling/toy", sources, dirs_exist_ok=True)
    edit(sources / "loader/ops/list.h", "X(merge, )", "X(merge, ) X(toy, )")
    header = sources / "include/cubinet/cubinet.h"
    edit(header, '"cubinet/core.h"', '"cubinet/core.h"\n#include "cubinet/toy.h"')
    edit(header, "} cubinet_api;", MEMBERS)
    return build(sources, sources / "build", VARIANTS, "cubinet-cli", "cubinet-check", "sim_driver")


@builds
@simulates
def test_a_new_operator_needs_its_own_files_and_one_list_entry(toy_build):
    cli = toy_build / "bin/cubinet"
    (row,) = json.loads(run(cli, "list-kernels", "--count", "12", "--json"))
    assert (row["op"], row["count"]["step"]) == ("toy", 4)
    assert "grid 3 x 1 x 1" in run(cli, "match", "toy", "--count", "1028")
    assert "count 6" in run(cli, "match", "toy", "--count", "6", status=1)
    assert "does not apply" in run(cli, "match", "gemm", "--count", "4", status=2)
    assert "1 passed" in run(
        toy_build / "bin/cubinet-check", "--filter=toy*", **simulated(toy_build)
    )
    library = ctypes.CDLL(toy_build / "lib/libcubinet.so")
    library.cubinet_get_api.restype = ctypes.POINTER(ctypes.c_uint64)
    api = library.cubinet_get_api(1)
    last_member = api[api[0] % 2**32 // 8 - 1]
    assert last_member == ctypes.cast(library.cubinet_toy, ctypes.c_void_p).value


@builds
@simulates
@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ("attention --dtype fp16", "dtype fp16"),
        ("attention --batch 1 --context 65536", "no attention combine kernel"),
        ("gemm", "no gemm"),
    ],
)
def test_a_filtered_builds_refusals_name_the_filter(toy_build, request_, words):
    said = run(toy_build / "bin/cubinet", "match", *request_.split(), status=1)
    assert words in said and f'CUBINET_VARIANTS="{VARIANTS}"' in said


def test_a_whole_build_names_no_filter():
    said = cubinet(f"match attention --sm {SM} --head-dim 7", status=1)
    assert "head_dim 7" in said and "CUBINET_VARIANTS" not in said


def includes():
    """Of each source, the project's own headers, found as the compilers find them."""
    roots = [
        ROOT / name for name in ("include", "kernels_src", "loader", "tools", "tests", "tests/sim")
    ]
    sources = [path for root in roots for path in root.rglob("*.[ch]*") if path.suffix != ".cmake"]
    return {
        path: [
            found
            for name in re.findall(r'#include "(.*)"', path.read_text(errors="replace"))
            for found in [root / name for root in (path.parent, *roots) if (root / name).exists()][
                :1
            ]
        ]
        for path in sources
    }


def test_a_family_includes_only_itself_and_what_all_share():
    kernels = ROOT / "kernels_src"
    crossings = {
        (path.relative_to(kernels).parts[0], header.relative_to(kernels).parts[0])
        for path, headers in includes().items()
        for header in headers
        if kernels in path.parents and kernels in header.parents
    }
    assert ("gemm", "common") in crossings and ("ptx", "common") not in crossings
    assert [pair for pair in crossings if pair[1] not in (pair[0], "common", "ptx")] == []


def test_no_two_modules_need_each_other():
    """A source and the header of its name count as one module."""
    needs = {}
    for path, headers in includes().items():
        module = path.with_suffix("") if path.suffix in (".c", ".h") else path
        needs.setdefault(module, set()).update(
            {h.with_suffix("") if h.suffix == ".h" else h for h in headers} - {module}
        )
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > 200
