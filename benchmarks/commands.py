"""Whole commands: where their time goes, and how they scale."""

import json
import math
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
# CIFAR-10's test set is too small for a long run of `once`.
REPEATED = zoo.RESULTS / "cifar10-five-times.npz"
CASES = {
    "mlp": (f"{HERE}/zoo.py:mlp", "mnist"),
    "resnet20": (f"{HERE}/zoo.py:resnet20", REPEATED),
    "resnet50": ("hf:microsoft/resnet-50", "imagenet"),
    "vgg16": ("timm:vgg16.tv_in1k", "imagenet"),
    "vit": ("hf:google/vit-base-patch16-224", "imagenet"),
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


def case(name):
    """The model's SPEC and its data."""
    spec, data = CASES[name]
    if data == REPEATED and not data.exists():
        data.parent.mkdir(exist_ok=True)
        with np.load(zoo.data_root() / "cifar10/test.npz") as file:
            np.savez(data, **{key: np.concatenate([values] * 5) for key, values in file.items()})
    return spec, zoo.data_root() / data


def half_a_minute(call, most):
    """A count of inputs on which `call` takes over 30 seconds, or else `most`; and its time."""
    count = 4
    while (seconds := call(count)) < 30 and count < most:
        # A very short run is mostly set-up, and predicts a long one badly.
        factor = min(3.5 / seconds, 12) if seconds < 2 else 35 / seconds
        count = min(math.ceil(count * factor), most)
    return count, seconds


def breakdown(name, small, device):
    spec, data = case(name)
    model, photos = yoao.load_model(spec).to(device), data.name == "imagenet"
    yoao.attack(model, yoao.load_data(data, model, limit=1))  # warm-up
    parts = "Passes", "Arithmetic", "Decoding", "Writing", "Report", "Start-up"
    yield name, "N", "Python", "Command", *parts, "In passes"
    for job in JOBS:
        verb = "evaluate" if job == "evaluate" else "attack"
        options = {"method": job} if verb == "attack" else {"eps": "4/255" if photos else "2/255"}

        def call(count, verb=verb, options=options):
            inputs = yoao.load_data(data, model, limit=count)
            return timed(partial(getattr(yoao, verb), model, inputs, **options), device)[1]

        if small:
            runs = [(count, call(count)) for count in ([1] if photos else [1, 100])]
        else:
            runs = [half_a_minute(call, len(yoao.load_data(data, model)))]
        for count, python in runs:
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


def beside_python(device):
    spec, data = f"{HERE}/zoo.py:resnet20", zoo.data_root() / "cifar10/test.npz"
    model = yoao.load_model(spec).to(device)
    yoao.attack(model, *zoo.cifar10(slice(100)))  # warm-up
    yield "ResNet-20", "N", "Python", "Command", "Its start-up", "The rest, over Python"
    for method, count in ("tight", 2000), ("once", 6000):
        call = partial(yoao.attack, model, *zoo.cifar10(slice(count)), method=method)
        python = timed(call, device)[1]
        t, _ = command(device, "attack", spec, data, "--method", method, "--limit", count)
        work = t["run"] + t["report"]
        seconds = (f"{value:.1f}" for value in (python, t["wall"], t["wall"] - work))
        yield method, count, *seconds, f"{work / python:.2f}"


def other_commands(device):
    spec, data = case("mlp")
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
    spec, data = f"{HERE}/zoo.py:resnet4b", case("resnet20")[1]
    for count in 5000, 50_000:
        times, _ = command(device, "attack", spec, data, "--limit", count)
        yield f"{count} images", f"{times['wall']:.1f}", f"{times['peak']:.2f}"


def workers(device):
    yield "tight, ResNet-20, 8,192 images", "Seconds"
    for count in 1, 2:
        options = "--method", "tight", "--limit", 8192, "--workers", count
        times, _ = command(device, "attack", *case("resnet20"), *options, OMP_NUM_THREADS="1")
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
    "scale/command": beside_python,
    "scale/other-commands": other_commands,
    "scale/growth": growth,
    "scale/workers": workers,
    "scale/photos": photos,
}
