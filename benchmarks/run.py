"""Regenerates the figures of docs/benchmarks.md, with the hardware and versions."""

import argparse
import platform
import re
import warnings
from fnmatch import fnmatch
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import torch

import peers
from yoao.core.tuning import has_fast_bfloat16
from zoo import RESULTS

# Each has BENCHMARKS: by name, a function of the device that yields a header and then rows.
FILES = (
    "comparisons",
    "families",
    "outputs",
    "dense",
    "sizes",
    "commands",
    "sketch",
    "evaluate",
    "generated",
    "train",
    "survival",
    "black_box",
    "universal",
    "detection",
    "paper",
)
PACKAGES = (
    "yoao", "torch", "timm", "transformers", "adv-lib", "foolbox", "torchattacks", "pyautoattack",
    "adversarial-robustness-toolbox", "kornia", "cospgd", "torchattack",
)  # fmt: skip


def benchmarks():
    return {name: run for file in FILES for name, run in import_module(file).BENCHMARKS.items()}


def circumstances(device):
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    processor = named[1] if named else platform.processor()
    hardware = f"{processor} ({torch.backends.cpu.get_cpu_capability()})"
    hardware += ", with bfloat16" if has_fast_bfloat16(device) else ", without bfloat16"
    hardware += f", {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    hardware += f", {torch.get_num_threads()} threads"
    return f"{hardware}; Python {platform.python_version()}, {versions}"


def table(rows):
    for number, row in enumerate(rows):
        yield f"| {' | '.join(map(str, row))} |"
        if not number:
            yield "| --- |" + " ---: |" * (len(row) - 1)


def main():
    peers.install()
    every = benchmarks()
    parser = argparse.ArgumentParser(description=__doc__, epilog=" ".join(every))
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'once/*'")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        if not any(fnmatch(name, pattern) for name in every):
            parser.error(f"no benchmark matches {pattern}; --help lists them")
    warnings.simplefilter("ignore")
    print(heading := circumstances(device := torch.device(arguments.device)))
    for name in (n for n in every if any(fnmatch(n, pattern) for pattern in arguments.patterns)):
        (path := RESULTS / f"{name}.md").parent.mkdir(parents=True, exist_ok=True)
        lines = [heading, ""]
        print(f"\n{name}\n")
        for line in table(every[name](device)):
            print(line, flush=True)
            lines.append(line)
        path.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
