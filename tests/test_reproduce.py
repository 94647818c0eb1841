"""`yoao reproduce`, on made-up data and tiny models."""

import csv
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import toys
import yoao
from yoao.cli.app import main
from yoao.runs.reproduction import models
from yoao.runs.reproduction import run as reproduce
from yoao.runs.reproduction.experiments import Subject
from yoao.training.loop import Loop, Schedule


def test_the_papers_conventions():
    model, x = toys.linear(), toys.images(40)
    wrong_labels = (toys.classes(model, x) + 1) % 5
    subject = Subject("toy", model, x, wrong_labels, torch.tensor(0.5), torch.tensor(0.25), 0)
    exact = toys.exact_distance(model, x, "l2")
    measured = subject.measure("deepfool", 1)
    assert measured["success_rate"] == 1
    assert measured["l2"] == pytest.approx(1.02 * float(exact.mean()) / 0.25, rel=0.01)
    weak = subject.measure("onepixel", None)
    assert 0 < weak["success_rate"] < 1
    assert weak["l2"] == pytest.approx(weak["success_rate"] * weak["pixel_l2_per_success"] / 0.25)


def test_each_epoch_takes_every_example_once_in_a_new_order():
    model, batches = toys.linear(), []

    def loss(rows):
        batches.append(rows)
        return model(toys.images(2)).sum()

    Loop(model, 12, Schedule(steps=6, batch_size=4, learning_rate=0.1)).advance(loss, until=99)
    first, second = np.reshape(batches, (2, 12)).tolist()
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


def test_the_whole_command_and_its_cache(tmp_path, monkeypatch):
    def run(out):
        words = f"yoao reproduce --quick --data root --cache models --out {out}"
        monkeypatch.setattr(sys, "argv", words.split())
        with pytest.raises(SystemExit, match="0"):
            main()
        with Path(out, "table1.csv").open() as file:
            return {(line["data"], line["method"]): line for line in csv.DictReader(file)}

    def unreachable(spec):
        raise yoao.InputError("No connection.")

    monkeypatch.chdir(tmp_path)
    for name, shape in {"cifar10": (3, 32, 32), "mnist": (1, 28, 28)}.items():
        Path("root", name).mkdir(parents=True)
        for file in "test", "train-0", "train-1":
            images = (toys.images(20, shape, grid=True) * 255).round().byte()
            np.savez(f"root/{name}/{file}.npz", images=images, labels=np.arange(20) % 10)
    for name in "RESNET", "VGG", "LENET":
        design = replace(getattr(models, name), width=8, schedule=Schedule(16, 8, 1e-3))
        monkeypatch.setattr(models, name, design)
    monkeypatch.setattr(reproduce, "QUICK_COUNT", 3)
    monkeypatch.setattr(reproduce, "load_model", unreachable)

    table = run("first")
    assert len(table) == 24 and table["cifar10", "yoao-released"]["paper_success_rate"] == "0.9381"
    assert table["mnist", "once"]["paper_l2"] == "" and float(table["mnist", "once"]["l2"]) > 0
    assert all(Image.open(f"first/figure{number}.png").width > 500 for number in (6, 7, 8))
    assert "Figure 9 was left out" in Path("first/report.html").read_text()
    monkeypatch.setattr(models, "train_until", None)
    assert [line["l2"] for line in run("second").values()] == [
        line["l2"] for line in table.values()
    ]
