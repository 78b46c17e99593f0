import os

import pytest
import torch

import support  # noqa: F401 (without a GPU, it starts the simulated driver)

os.environ["CUBINET_LOG"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
