import os

import pytest
import torch

os.environ["CUBINET_LOG"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
