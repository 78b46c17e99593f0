"""Without a GPU, CPU tensors stand for device memory on the simulated driver."""

import ctypes
import os

import pytest
import torch

from support import DEVICE, ON_GPU

os.environ["CUBINET_LOG"] = "1"

if not ON_GPU:
    os.environ["CUBINET_SIM_HOST_MEMORY"] = "1"
    from cubinet.ops import _gpu

    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    _gpu.DEVICE_TYPE = "cpu"
    _gpu.current_device = lambda: 0
    _gpu.current_stream = lambda index: 0
    _gpu.is_capturing = lambda: False
    _gpu.start_context = lambda: None


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_terminal_summary(terminalreporter):
    """In the form that tools/test adds up."""
    passed, failed, errors, skipped = (
        len(terminalreporter.stats.get(kind, []))
        for kind in ("passed", "failed", "error", "skipped")
    )
    terminalreporter.write_line(
        f"{passed} passed, {failed + errors} failed, {skipped} skipped (on {DEVICE})"
    )
