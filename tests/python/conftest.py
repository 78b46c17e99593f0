import os

import pytest
import torch

from support import DEVICE

os.environ["CUBINET_LOG"] = "1"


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
