"""Runs yoao beside its peers, on the same model, images and threads. See docs/benchmarks.md."""

import argparse
import json
import platform
import statistics
import warnings
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

import torch

import peers
import zoo
from comparisons import COMPARISONS
from measure import score
from plot import plot_curve

RESULTS = Path(__file__).parent / "results"
COLUMNS = "Fooled", "As PNG", "Median", "Forward", "Backward", "ms per image", "Time ratio"


def compare(comparison, device, earlier):
    """`earlier` holds rows of peers that need not run again."""
    entrants = [entrant for entrant in comparison.entrants if entrant.name not in earlier]
    model, images, labels = zoo.correctly_classified(comparison.model, comparison.count)
    model, images, labels = model.to(device), images.to(device), labels.to(device)
    model.requires_grad_(False)
    targets = None
    if comparison.targeted:
        shifts = torch.randint(1, 10, labels.shape, generator=torch.Generator().manual_seed(0))
        targets = (labels + shifts.to(device)) % 10

    for entrant in entrants:  # warm-up
        entrant.run(model, images[:2], labels[:2], None if targets is None else targets[:2])
    # Interleaved, so that a slow spell of the machine meets every entrant.
    rounds = [
        [entrant.run(model, images, labels, targets) for entrant in entrants]
        for _ in range(comparison.repeats)
    ]
    rows = {}
    for entrant, runs in zip(entrants, zip(*rounds, strict=True), strict=True):
        adversarial, _, forwards, backwards = runs[0]
        classes = labels if targets is None else targets
        rows[entrant.name] = score(
            model, images, adversarial, classes, comparison.norm, comparison.targeted
        ) | {
            "forwards": forwards / len(images),
            "backwards": backwards / len(images),
            "ms": 1000 * statistics.median(run[1] for run in runs) / len(images),
        }
    return rows | earlier


def table(name, norm, rows):
    first = next(iter(rows.values()))
    lines = [
        f"| {name}, {norm}, {len(first['distances'])} images | {' | '.join(COLUMNS)} |",
        "| --- |" + " ---: |" * len(COLUMNS),
    ]
    for entrant, row in rows.items():
        time = f"{row['ms']:.2f} | {row['ms'] / first['ms']:.1f}" if row["ms"] else "- | -"
        lines.append(
            f"| {entrant} | {row['success']:.1%} | {row['saved']:.1%} | {row['median']:.4g} "
            f"| {row['forwards']:.1f} | {row['backwards']:.2f} | {time} |"
        )
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog=" ".join(COMPARISONS))
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'once/*'")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--reuse", action="store_true", help="keep the peers' distances from the last run, untimed"
    )
    arguments = parser.parse_args()
    names = [n for n in COMPARISONS if any(fnmatch(n, pattern) for pattern in arguments.patterns)]
    if not names:
        parser.error("no comparison matches; --help lists them")
    peers.install()
    warnings.simplefilter("ignore")
    device = torch.device(arguments.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    packages = "yoao", "torch", "adv-lib", "foolbox", "torchattacks"
    print(f"{hardware}, {torch.get_num_threads()} threads;", end=" ")
    print(", ".join(f"{package} {version(package)}" for package in packages) + "\n")
    for name in names:
        path, earlier = RESULTS / f"{name}.json", {}
        if arguments.reuse and path.exists():
            stored = json.loads(path.read_text()).items()
            earlier = {who: row | {"ms": None} for who, row in stored if not who.startswith("yoao")}
        rows = compare(COMPARISONS[name], device, earlier)
        print(table(name, COMPARISONS[name].norm, rows), flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(rows))
        if name.startswith("curve/"):
            plot_curve(rows, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
