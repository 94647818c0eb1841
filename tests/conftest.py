import os
import sys

import numpy as np
import pytest

import toys
from yoao.cli.app import main


def pytest_configure(config):
    config.addinivalue_line("markers", "real: needs the data in YOAO_DATA, the peers and the hub")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real") and "YOAO_DATA" not in os.environ:
        pytest.skip("YOAO_DATA is not set")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in a folder with set.npz, 3 of whose 20 labels are wrong. Gives status and output."""
    monkeypatch.chdir(tmp_path)
    x = toys.images(20, grid=True)
    labels = toys.classes(toys.network(), x)
    labels[:3] = (labels[:3] + 1) % 5
    np.savez("set.npz", images=(x * 255).round().byte().permute(0, 2, 3, 1), labels=labels)

    def run(*extra, model=toys.SPEC, data="set.npz", out="run", name="attack"):
        usual = [] if name == "report" else ["--model", model, "--data", data, "--out", out]
        arguments = [name, *usual, *extra]
        monkeypatch.setattr(sys, "argv", ["yoao", *arguments])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        return exit.value.code, printed.err if exit.value.code == 2 else printed.out

    return run
