"""Makefile.cubin, on a small family of kernels made for the purpose."""

import re
import shutil

import pytest

from programs import ROOT, edit, run

MAKE = "make --silent -j4 -f Makefile.cubin"
SOURCE = """
#include "common/kernel.cuh"
#include "toy/words.cuh"
#define ROLE(X) X(size, NUMBER)
DECLARE_ROLE(Toy, ROLE);
struct Params { int *data; };
KERNEL_TRAITS(.op = "toy", .role = "main", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(Params), .threads = 32, .blocks_per_sm = 1)
KERNEL_PROPERTIES(ToyProperties, .size = SIZE)
KERNEL_ENTRY(Params, 64) {
  int words[kWords];
  for (int i = 0; i < kWords; ++i)
    words[i] = params.data[i] + SIZE;
  params.data[0] = words[threadIdx.x % kWords];
}
"""


class Tree:
    """Starts with the variants toy_one and toy_two."""

    def __init__(self, root, tools):
        self.root, self.toy = root, root / "src/toy"
        for shared in ("common", "ptx"):
            shutil.copytree(ROOT / "kernels_src" / shared, root / "src" / shared)
        shutil.copytree(tools, root / "work")
        self.toy.mkdir()
        (self.toy / "toy.cu").write_text(SOURCE)
        self.set_words(1)
        self.add("variant,toy_one", 1)
        self.add("variant,toy_two", 2)

    def set_words(self, count):
        (self.toy / "words.cuh").write_text(f"constexpr int kWords = {count};\n")

    def add(self, call, size):
        with (self.toy / "variants.mk").open("a") as file:
            print(f"$(call {call},toy/toy.cu,SIZE={size})", file=file)

    def build(self, *variables, status=0):
        folders = [
            f"{name}={self.root / folder}"
            for name, folder in (
                ("KERNEL_DIR", "src"),
                ("CUBIN_DIR", "cubins"),
                ("WORK_DIR", "work"),
            )
        ]
        return run(f"{MAKE} SMS=90 embed", *folders, *variables, status=status)

    def refusal(self, *variables):
        return self.build(*variables, status=2)

    def output(self):
        return [(self.root / "work" / name).read_text() for name in ("table.c", "images_sm90a.c")]


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    run(MAKE, f"WORK_DIR={folder}", folder / "compile-cubin", folder / "write-table")
    return folder


@pytest.fixture
def tree(tmp_path, tools):
    return Tree(tmp_path / "first", tools)


def compiled(said):
    return sorted(re.findall(r"compiled (\w+)_sm", said))


def test_only_what_changed_is_compiled(tree):
    assert "toy: 2 cubins" in tree.build()
    written = (tree.root / "work/table.c").stat().st_mtime_ns
    (tree.toy / "toy.cu").touch()
    assert tree.build() == "" and (tree.root / "work/table.c").stat().st_mtime_ns == written
    tree.add("variant,toy_three", 3)
    assert compiled(tree.build()) == ["toy_three"] and "toy_three_sm90a_image" in tree.output()[1]
    tree.set_words(2)
    assert "toy: 3 cubins" in tree.build()
    (tree.root / "cubins/sm_90/toy_one_sm90a.cubin").write_text("damaged")
    assert compiled(tree.build()) == ["toy_one"]


def test_the_same_inputs_give_the_same_bytes(tree, tmp_path, tools):
    second = Tree(tmp_path / "second", tools)
    tree.build(), second.build()
    assert tree.output() == second.output()


def test_a_filled_folder_needs_no_nvrtc(tree, tmp_path, tools):
    second = Tree(tmp_path / "second", tools)
    tree.build()
    assert "NVRTC 12.9 or later was not found" in second.refusal("NVRTC=/nowhere")
    shutil.copytree(tree.root / "cubins", second.root / "cubins", dirs_exist_ok=True)
    second.build("NVRTC=/nowhere")
    assert tree.output() == second.output()
    second.set_words(2)
    assert "out of date" in second.refusal("NVRTC=/nowhere")


@pytest.mark.parametrize(("new", "words"), [("nonsense", "nonsense"), ("", "size_values")])
def test_a_compile_error_or_a_missing_property_fails(tree, new, words):
    edit(tree.toy / "toy.cu", ".size = SIZE", new)
    assert words in tree.refusal()


def test_a_duplicate_row_fails(tree):
    tree.add("variant,toy_again", 2)
    assert "toy_again_sm90a duplicates toy_two_sm90a" in tree.refusal()
    tree.add("variant,toy_one", 5)
    assert "toy_one is listed twice" in tree.refusal()


def test_a_spill_must_be_declared(tree):
    tree.set_words(200)
    assert "toy_one_sm90a spills" in tree.refusal()
    tree.build("KERNEL_DEFINES=ALLOWED_STACK_BYTES=2000")
    tree.set_words(300)
    assert "local memory" in tree.refusal("KERNEL_DEFINES=ALLOWED_STACK_BYTES=2000")


@pytest.mark.parametrize("sm", [90, 100, 120])
def test_a_load_may_not_come_before_the_wait_for_the_previous_kernel(tree, sm):
    edit(tree.toy / "toy.cu", "  int words", "  await_previous_kernel();\n  int words")
    tree.build(f"SMS={sm}")
    edit(tree.toy / "toy.cu", "  await_prev", "  if (params.data[1] == 0) return;\n  await_prev")
    assert "loads from global memory before it waits" in tree.refusal(f"SMS={sm}")


def test_a_variant_may_be_for_several_targets(tree):
    tree.add("variant_for,90a 100a,toy_own", 3)
    said = tree.build("SMS=80 90 100")
    assert "toy_own_sm90a" in said and "toy_own_sm100a" in said and "toy_own_sm80" not in said
    tree.add("variant_for,90,toy_lost", 4)
    assert 'toy_lost is for "90"' in tree.refusal()


def test_a_spare_tile_is_built_only_when_asked_for(tree):
    tree.add("variant,toy_spare", 3)
    with (tree.toy / "variants.mk").open("a") as variants:
        variants.write("$(call spare_on,90a,toy_spare)\n")
    said = tree.build("SMS=80 90")
    assert "toy_spare_sm80" in said and "toy_spare_sm90a" not in said
    assert "toy_spare_sm90a" in tree.build("SPARE_TILES=1")
    edit(tree.toy / "variants.mk", "90a,toy_spare", "90a,toy_lost")
    assert "the spare toy_lost is no variant" in tree.refusal()


def test_a_filter_chooses_variants(tree):
    tree.add("variant,toy_three", 3)
    assert compiled(tree.build("VARIANTS=*_one,toy_t?o")) == ["toy_one", "toy_two"]
    assert "toy_three" not in tree.output()[0]
    assert '"it\'s", which matches no variant' in tree.refusal("VARIANTS=toy_one it's")


def test_targets_have_usual_spellings(tree):
    assert run(MAKE, "targets", "SMS=all") == "100a 100f 103a 120f 80 86 89 90a\n"
    assert run(MAKE, "targets", "SMS=80;8.7,sm_90 121") == "120f 80 87 90a\n"
    assert "it takes all, native, or a list" in tree.refusal("SMS=75")
