"""A pytest plugin that seeds each of the host's tests, and keeps a fixed sample of them."""

import zlib

import numpy as np
import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1)


def pytest_collection_modifyitems(config, items):
    # By checksum, since a stride would keep step with the parameters and miss some altogether.
    one_in = config.getoption("--one-in")
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % one_in == 0]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    torch.manual_seed(0)
    np.random.seed(0)
