"""What yoao's own runs write. None of it is data for a scan that passes through their folders."""

import json
from pathlib import Path

MANIFEST, SUMMARY, PIECES, LOCK = "run.json", "summary.json", "pools", ".lock"
RESULTS = "results.csv", "images", "originals"
WEIGHTS, CHECKPOINT, PERTURBATION = (
    "model.safetensors",
    "checkpoint.safetensors",
    "perturbation.npy",
)
HUB_CONFIGS = "config.json", "preprocessor_config.json"
CONTENTS = {
    "attack": RESULTS,
    "evaluate": RESULTS,
    "compare": (*RESULTS, "compare.csv", "methods"),
    "detect": (*RESULTS, "detections.csv"),
    "train": (WEIGHTS, CHECKPOINT, "history.csv", "evaluation"),
    "universal": (*RESULTS, PERTURBATION, "perturbation.png", CHECKPOINT),
    "reproduce": ("table1.csv", "curves.csv", *(f"figure{number}.png" for number in range(6, 10))),
}


def contents(command: str, model: str) -> tuple[str, ...]:
    """The names that a run of `command` on the SPEC `model` writes."""
    # Beside any other run, a config.json is the user's own.
    configs = HUB_CONFIGS if command == "train" and model.startswith("hf:") else ()
    # The summary goes first, so that a half-cleared folder never looks finished.
    return SUMMARY, PIECES, "report.html", *CONTENTS.get(command, ()), *configs, MANIFEST


def outputs_in(folder: Path) -> tuple[str, ...]:
    """The names in `folder` that belong to a run. The user's own files may lie beside them."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        ours = manifest["program"] == "yoao"
        return contents(manifest["command"], manifest["model"]) if ours else ()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return ()


def leads_to_a_run(folder: Path) -> bool:
    """Also to one that has only just begun, and holds nothing but its lock."""
    return any(folder.rglob(LOCK)) or any(outputs_in(f.parent) for f in folder.rglob(MANIFEST))
