"""Runs programs as a user would, from the repository's root."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("CUBINET_BUILD", "build")
CLI, CHECK, SCENARIOS, LIBRARY = (
    BUILD / "bin/cubinet",
    BUILD / "bin/cubinet-check",
    BUILD / "bin/cubinet-scenarios",
    BUILD / "lib/libcubinet.so",
)
JOBS = f"-j{os.cpu_count()}"

builds = pytest.mark.skipif("CUBINET_NO_BUILD" in os.environ, reason="it compiles")
simulates = pytest.mark.skipif(not (BUILD / "sim").exists(), reason="needs the simulated driver")


def run(line, *words, status=0, input=None, cwd=ROOT, **variables):
    """`line` is a path, or text to split. Returns the output or, after a failure, both streams."""
    command = [*(shlex.split(line) if isinstance(line, str) else [line]), *words]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        command,
        input=input,
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        errors="replace",
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout + (done.stderr if status else "")


def cubinet(line, **options):
    return run(CLI, *shlex.split(line), **options)


def rows(filters=""):
    return json.loads(cubinet(f"list-kernels --json {filters}"))


# The capability that tests use.
SM = max((int(row["sm"].rstrip("af")) for row in rows()), key=lambda sm: (sm == 90, -sm))


def simulated(build=BUILD):
    return {"LD_LIBRARY_PATH": build / "sim", "CUBINET_SIM_GPUS": SM}


def copy_sources(folder):
    ignored = shutil.ignore_patterns("build", "build-*", ".*", "sm_*", "dist", "__pycache__")
    return shutil.copytree(ROOT, folder / "sources", ignore=ignored)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def build(sources, folder, variants, *targets, sm=SM):
    """Quickly, without optimising the host's code."""
    options = f"-DCUBINET_SMS={sm}", f"-DCUBINET_VARIANTS={variants}", "-DCMAKE_BUILD_TYPE=None"
    run("cmake", "-S", sources, "-B", folder, *options)
    run("cmake --build", folder, JOBS, "--target", *targets)
    return folder
