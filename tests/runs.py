"""Reading run folders without yoao."""

import csv
import json
from pathlib import Path


def rows(folder="run"):
    with Path(folder, "results.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def summary(folder="run"):
    return json.loads(Path(folder, "summary.json").read_text())


def results(folder):
    """Every file that holds results, which excludes times."""
    files = [
        Path(folder, "results.csv"),
        *Path(folder).rglob("*.png"),
        *Path(folder).rglob("*.npy"),
    ]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}
