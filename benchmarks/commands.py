"""Whole commands: where their time goes, and how they scale."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import yoao
import zoo
from entrants import timed

HERE = Path(__file__).resolve().parent
# A model's SPEC and data, and for each job the inputs that keep a command busy for over 30 seconds.
CASES = {
    "mlp": (f"{HERE}/zoo.py:mlp", "mnist", [10_000] * 4),
    "resnet20": (f"{HERE}/zoo.py:resnet20", "cifar10/test.npz", [10_000, 2500, 8000, 2000]),
    "resnet50": ("hf:microsoft/resnet-50", "imagenet", [130, 28, 70, 32]),
    "vgg16": ("timm:vgg16.tv_in1k", "imagenet", [48, 12, 36, 10]),
    "vit": ("hf:google/vit-base-patch16-224", "imagenet", [26, 7, 18, 6]),
}
JOBS = "once", "tight", "pgd", "evaluate"


def command(device, name, spec, data, *options, folder=None, **environment):
    """The seconds of its parts, with `wall` from launch to exit, and its summary."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = name, "--model", spec, "--data", zoo.data_root() / data, "--device", device
        line = sys.executable, HERE / "stopwatch.py", *arguments, "--out", folder or "run", *options
        run = partial(
            subprocess.run, [*map(str, line)], cwd=scratch, env=os.environ | environment,
            check=True, capture_output=True,
        )  # fmt: skip
        wall = timed(run, device)[1]
        times = Counter(json.loads(Path(scratch, "times.json").read_text()), wall=wall)
        return times, json.loads(Path(scratch, folder or "run", "summary.json").read_text())


def breakdown(name, small, device):
    spec, data, counts = CASES[name]
    model = yoao.load_model(spec).to(device)
    yoao.attack(model, yoao.load_data(zoo.data_root() / data, model, limit=1))  # warm-up
    parts = "Passes", "Arithmetic", "Decoding", "Writing", "Report", "Start-up"
    yield name, "N", "Python", "Command", *parts, "In passes"
    for job, largest in zip(JOBS, counts, strict=True):
        for count in [1, 100][: 1 if data == "imagenet" else 2] if small else [largest]:
            inputs = yoao.load_data(zoo.data_root() / data, model, limit=count)
            options = (
                {"eps": "4/255" if data == "imagenet" else "2/255"}
                if job == "evaluate"
                else {"method": job}
            )
            verb = "evaluate" if job == "evaluate" else "attack"
            python = timed(partial(getattr(yoao, verb), model, inputs, **options), device)[1]
            flags = (f"--{key}={value}" for key, value in (options | {"limit": count}).items())
            t, _ = command(device, verb, spec, data, *flags)
            figures = (
                python, t["wall"], t["passes"], t["run"] - t["passes"], t["decoding"], t["writing"],
                t["report"], t["wall"] - t["run"] - t["report"],
            )  # fmt: skip
            yield (
                job,
                count,
                *(f"{value:.3g}" for value in figures),
                f"{t['passes'] / t['wall']:.0%}",
            )


def other_commands(device):
    spec, data, _ = CASES["mlp"]
    yield "mlp", "N", "Seconds", "Peak GB"
    for name, *options in (
        ("compare", "--methods", "once,tight,pgd"), ("train", "--eps", "0.1"),
        ("universal", "--eps", "0.1")
    ):  # fmt: skip
        for count in 100, 10_000:
            times, _ = command(device, name, spec, data, "--limit", count, *options)
            yield name, count, f"{times['wall']:.1f}", f"{times['peak']:.2f}"


def growth(device):
    yield "attack, ResNet-4B", "Seconds", "Peak GB"
    with (
        np.load(zoo.data_root() / "cifar10/test.npz") as file,
        tempfile.TemporaryDirectory() as scratch,
    ):
        np.savez(
            path := Path(scratch, "set.npz"),
            **{k: np.concatenate([v] * 5) for k, v in file.items()},
        )
        for count in 5000, 50_000:
            times, _ = command(device, "attack", f"{HERE}/zoo.py:resnet4b", path, "--limit", count)
            yield f"{count} images", f"{times['wall']:.1f}", f"{times['peak']:.2f}"


def workers(device):
    yield "tight, ResNet-20, 3,072 images", "Seconds"
    for count in 1, 2:
        options = "--method", "tight", "--limit", 3072, "--workers", count
        times, _ = command(device, "attack", *CASES["resnet20"][:2], *options, OMP_NUM_THREADS="1")
        yield f"{count} single-threaded", f"{times['wall']:.1f}"


def photos(device):
    yield "once, ResNet-18", "Fooled", "Median L2", "B", "ms per image", "Peak GB"
    with tempfile.TemporaryDirectory() as cache:
        for title, *options in (
            ("cold cache", "--limit", 100, "--cache", cache),
            ("warm cache", "--limit", 100, "--cache", cache),
            ("--full-size", "--limit", 50, "--full-size"),
        ):
            times, found = command(device, "attack", "timm:resnet18.tv_in1k", "imagenet", *options)
            yield (
                title, f"{found['success_rate']:.0%}", f"{found['median_distance']:.2f}",
                f"{found['mean_backwards']:.2f}", f"{1000 * found['seconds_per_image']:.0f}",
                f"{times['peak']:.2f}",
            )  # fmt: skip


BENCHMARKS = {
    **{f"long/{name}": partial(breakdown, name, False) for name in CASES},
    **{f"short/{name}": partial(breakdown, name, True) for name in CASES},
    "scale/other-commands": other_commands,
    "scale/growth": growth,
    "scale/workers": workers,
    "scale/photos": photos,
}
