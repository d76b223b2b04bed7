import os

import pytest
import torch

os.environ["MPLBACKEND"] = "agg"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
