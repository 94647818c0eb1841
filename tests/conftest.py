import os

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "real: needs the data in YOAO_DATA, the peers and the hub")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real") and "YOAO_DATA" not in os.environ:
        pytest.skip("YOAO_DATA is not set")
