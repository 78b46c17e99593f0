"""The packages of tools/package, outside the checkout and on glibc 2.28, emulated.

It tests those in $DIST, or else makes them with only the kernels of a decode step.
"""

import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from programs import JOBS, ROOT, run, simulated, simulates

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("micromamba", "qemu-aarch64", "dpkg"))),
    reason="needs micromamba, QEMU and dpkg",
)
VARIANTS = "attention_decode_*16_kv*16_d128_h8 attention_combine"
CAPABILITIES = {"x86_64": [90], "aarch64": [87, 90, 110]}
LIBRARY = "lib/libcubinet.so.0"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    if "DIST" in os.environ:
        return Path(os.environ["DIST"]).resolve()
    folder = tmp_path_factory.mktemp("dist")
    run("tools/package", DIST=folder, CUBINET_SMS="87;90;110", CUBINET_VARIANTS=VARIANTS)
    return folder


@pytest.fixture(scope="module", params=CAPABILITIES)
def arch(request):
    return request.param


def only(paths):
    (path,) = paths
    return path


@pytest.fixture(scope="module")
def prefixes(dist, arch, tmp_path_factory):
    """Of the tarball, the .deb and the wheel."""
    folder = tmp_path_factory.mktemp(arch)
    run("tar -xf", only(dist.glob(f"*{arch}.tar.gz")), "-C", folder)
    tarball = only(folder.iterdir())
    run("dpkg --extract", only(dist.glob(f"*{arch}.deb")), folder / "deb")
    zipfile.ZipFile(only(dist.glob(f"*{arch}.whl"))).extractall(folder / "wheel")
    return tarball, folder / "deb/usr", folder / "wheel/cubinet"


@pytest.fixture(scope="module")
def client(dist, arch, tmp_path_factory):
    """A build of the decode step and of the simulated driver."""
    folder = tmp_path_factory.mktemp("client")
    options = "-DCMAKE_TOOLCHAIN_FILE=cmake/toolchain.cmake", f"-DCUBINET_VARIANTS={VARIANTS}"
    run("cmake -S . -DCUBINET_SMS=90 -B", folder, *options, CUBINET_ARCH=arch)
    run("cmake --build", folder, JOBS, "--target", "decode-step", "sim_driver", CUBINET_ARCH=arch)
    return folder


def emulate(arch, program, *words, driver="", **variables):
    """With no library of this machine."""
    libraries = ROOT / f".deps/toolchain-{arch}/{arch}-conda-linux-gnu/sysroot/lib64"
    loader = only(libraries.glob("ld-2.28.so"))
    search = "--inhibit-cache", "--library-path", f"{libraries}:{driver}"
    return run(f"qemu-{arch}", loader, *search, program, *words, cwd=program.parent, **variables)


def test_all_hold_one_library_and_the_notices(prefixes):
    assert len({(prefix / LIBRARY).read_bytes() for prefix in prefixes}) == 1
    for prefix in (*prefixes[:2], prefixes[2].parent):
        assert "Zstandard" in only(prefix.rglob("NOTICE")).read_text()
        assert only(prefix.rglob("LICENSE"))


def test_the_wheel_and_the_deb_say_where_they_run(dist, arch):
    wheel = only(dist.glob(f"*-py3-none-manylinux_2_28_{arch}.whl"))
    verdict = run(sys.executable, "-m", "auditwheel", "show", wheel)
    assert int(re.search(f'platform\\s+tag:\\s+"manylinux_2_(\\d+)_{arch}"', verdict)[1]) <= 28
    fields = run("dpkg --field", only(dist.glob(f"*{arch}.deb")), "Architecture", "Depends")
    debian = {"x86_64": "amd64", "aarch64": "arm64"}[arch]
    assert fields == f"Architecture: {debian}\nDepends: libc6 (>= 2.28)\n"


def test_each_command_line_serves_each_gpu(prefixes, arch):
    for prefix in prefixes:
        for sm in CAPABILITIES[arch]:
            said = emulate(
                arch, prefix / "bin/cubinet", "match", "attention", f"--sm={sm}", "--json"
            )
            assert json.loads(said)["kernel"]["sm"].rstrip("af") == str(sm)


def test_a_decode_step(prefixes, client, arch):
    for prefix, sm in zip(prefixes, 3 * CAPABILITIES[arch], strict=False):
        step = client / "bin/decode-step", prefix / LIBRARY
        assert f"_sm{sm}" in emulate(arch, *step, driver=client / "sim", CUBINET_SIM_GPUS=sm)


@simulates
@pytest.mark.parametrize("pattern", [f"*_{os.uname().machine}.whl", "cubinet-*[0-9].[0-9].tar.gz"])
def test_pip_installs_the_wheel_and_the_sdist(dist, pattern, tmp_path):
    package, bin = only(dist.glob(pattern)), tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", bin.parent)
    run(bin / "pip", "install", package, cwd=tmp_path, CUBINET_SMS=90, CUBINET_VARIANTS=VARIANTS)
    run(bin / "python", ROOT / "tests/consumer/main.py", cwd=tmp_path, **simulated())
