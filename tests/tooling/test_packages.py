"""Each way to get cubinet from build/ or from git, ending in a decode step on the simulated driver.

It leaves the wheel in build/wheel/.
"""

import re
import shutil
import sys

import pytest

from programs import BUILD, JOBS, ROOT, SM, copy_sources, run, simulated, simulates

pytestmark = simulates
CUBINS = ROOT / re.search("CUBIN_DIR:STRING=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed in one place and used from another."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake --install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    sources = copy_sources(tmp_path_factory.mktemp("git"))
    for step in ("init --initial-branch main", "add .", "commit -m test"):
        run(f"git -c user.name=test -c user.email=test@localhost {step}", cwd=sources)
    return f"file://{sources}"


def run_consumer(folder, *options):
    run("cmake -S tests/consumer -B", folder, *options)
    run("cmake --build", folder, JOBS)
    run(folder / "consumer", **simulated())


def test_the_installed_programs_run(prefix):
    assert "attention_decode" in run(prefix / "bin/cubinet", "match", "attention", f"--sm={SM}")
    run(prefix / "bin/cubinet-check", "--filter=merge_fp16*", **simulated())
    assert "[libcubinet.so.0]" in run("readelf --dynamic", *prefix.rglob("libcubinet.so"))


@pytest.mark.parametrize("compiler", ["cc -std=c99 -x c", "c++ -std=c++17 -x c++"])
@pytest.mark.parametrize("header", sorted(path.name for path in ROOT.glob("include/cubinet/*")))
def test_each_header_stands_alone(prefix, compiler, header):
    strict = f"{compiler} -Wall -Wextra -pedantic-errors -Werror -fsyntax-only - -I"
    run(strict, prefix / "include", input=f"#include <cubinet/{header}>\n")


def test_find_package(prefix, tmp_path):
    run_consumer(tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    assert "libcubinet" not in run("readelf --dynamic", tmp_path / "static-consumer")
    run(tmp_path / "static-consumer", **simulated())


@pytest.mark.parametrize("static", ["", "--static"])
def test_pkg_config(prefix, tmp_path, static):
    libdir = next(prefix.rglob("libcubinet.a")).parent
    flags = run(
        f"pkg-config {static} --cflags --libs cubinet", PKG_CONFIG_PATH=libdir / "pkgconfig"
    )
    flags = (
        flags.replace("-lcubinet", "-l:libcubinet.a")
        if static
        else f"{flags} -ldl -Wl,-rpath,{libdir}"
    )
    run(f"cc tests/consumer/main.c {flags} -o", tmp_path / "consumer")
    run(tmp_path / "consumer", **simulated())


def test_the_tarball_and_the_deb(tmp_path):
    run("cpack --config", BUILD / "CPackConfig.cmake", "-B", tmp_path / "packages")
    run("tar -xf", *tmp_path.glob("packages/*.tar.gz"), "-C", tmp_path)
    run_consumer(
        tmp_path / "from-tarball", f"-DCMAKE_PREFIX_PATH={next(tmp_path.glob('cubinet-*'))}"
    )
    if shutil.which("dpkg"):
        run("dpkg --extract", *tmp_path.glob("packages/*.deb"), tmp_path / "root")
        run_consumer(tmp_path / "from-deb", f"-DCMAKE_PREFIX_PATH={tmp_path}/root/usr")


def test_fetch_content(git_url, tmp_path):
    few = "-DCUBINET_VARIANTS=attention_decode_fp16_kvfp16_d128_h8 attention_combine"
    run_consumer(tmp_path, f"-DGIT_URL={git_url}", f"-DCUBINET_SMS={SM}", few)


def test_the_wheel_from_git_in_a_clean_environment(git_url, tmp_path, monkeypatch):
    """One cubin is left out, so that the build has to find the NVRTC that pip gave it."""
    cubins, bin, wheels = tmp_path / "cubins", tmp_path / "venv/bin", BUILD / "wheel"
    shutil.copytree(
        CUBINS / f"sm_{SM}", cubins / f"sm_{SM}", ignore=shutil.ignore_patterns("merge_fp16*")
    )
    monkeypatch.delenv("NVRTC", raising=False)
    shutil.rmtree(wheels, ignore_errors=True)
    run(sys.executable, "-m", "venv", bin.parent)
    run(
        bin / "pip",
        "wheel",
        "--wheel-dir",
        wheels,
        f"git+{git_url}",
        CUBINET_SMS=SM,
        CUBINET_CUBIN_DIR=cubins,
    )
    run(bin / "pip", "install", "--no-index", *wheels.glob("cubinet-*-py3-none-linux*.whl"))
    assert "merge_fp16" in run(bin / "cubinet", "list-kernels")
    run(bin / "python", "tests/consumer/main.py", **simulated())
