"""CUBINET_SIMULATOR=FOLDER runs the operators on CPU tensors, on the simulated driver there."""

import ctypes
import os
from functools import cache
from pathlib import Path

_FOLDER = os.environ.get("CUBINET_SIMULATOR", "")

ENABLED = _FOLDER != ""


def _load() -> ctypes.CDLL:
    """The library then finds it by its soname."""
    path = Path(_FOLDER, "libcuda.so.1").resolve()
    driver = ctypes.CDLL(str(path)) if path.is_file() else None
    if driver is None or not hasattr(driver, "cubinet_sim_control"):
        raise ValueError(
            f"CUBINET_SIMULATOR is {_FOLDER!r}, which holds no simulated driver; it must be the "
            "sim/ folder of a build of cubinet"
        )
    if ctypes.CDLL("libcuda.so.1")._handle != driver._handle:
        raise RuntimeError(
            "CUBINET_SIMULATOR is set, but NVIDIA's driver is loaded already; import "
            "cubinet.simulator before torch"
        )
    os.environ["CUBINET_SIM_HOST_MEMORY"] = "1"
    return driver


if ENABLED:
    _driver = _load()


@cache
def stream(ordinal: int = 0) -> int:
    """One for every thread. As with CUDA, a process that has used it cannot fork and go on."""
    context, created = ctypes.c_void_p(), ctypes.c_void_p()
    if status := (
        _driver.cuInit(0)
        or _driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
        or _driver.cuCtxSetCurrent(context)
        or _driver.cuStreamCreate(ctypes.byref(created), 0)
    ):
        raise RuntimeError(f"the simulated driver did not start (CUDA error {status})")
    return created.value or 0
