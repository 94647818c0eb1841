"""A finished run in a few lines of text, from its folder alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from yoao.data.outputs import WEIGHTS
from yoao.report import reproduction
from yoao.report.attack import attack_headline
from yoao.report.comparison import cells, shared_circumstances
from yoao.report.detection import detection_circumstances, detection_headline
from yoao.report.evaluation import evaluation_headline
from yoao.report.summary import circumstances
from yoao.report.universal import universal_circumstances, universal_headline
from yoao.store.run_folder import RunFolder


@dataclass
class Digest:
    circumstances: list[str] = field(default_factory=list)
    # A figure's name, value and explanation in each, unless there are headings.
    rows: Sequence[Sequence[str]] = ()
    headings: Sequence[str] = ()
    caption: str | None = None
    verdict: str | None = None
    warnings: list[str] = field(default_factory=list)
    files: dict[str, Path] = field(default_factory=dict)


def digest_of(whole: RunFolder) -> Digest:
    digest = Digest(warnings=whole.summary()["notes"], files={"Report": whole.path / "report.html"})
    folder = whole
    if whole.manifest()["command"] == "train":
        data, count = whole.manifest()["data"], whole.summary()["training_count"]
        digest.circumstances.append(f"Trained on {count} inputs of {data}")
        folder, digest.files["Weights"] = whole.part("evaluation"), whole.path / WEIGHTS
    manifest, summary = folder.manifest(), folder.summary()
    match manifest["command"]:
        case "attack":
            lines, digest.rows = circumstances(manifest), attack_headline(summary, manifest)
        case "evaluate":
            lines, digest.rows = circumstances(manifest), evaluation_headline(summary, manifest)
            triggered = [check for check in summary["checks"] if check["status"] == "triggered"]
            digest.warnings += [f"{check['name']}: {check['message']}" for check in triggered]
            digest.verdict = summary["verdict"]
        case "detect":
            lines = detection_circumstances(manifest)
            digest.rows = detection_headline(summary, manifest)
        case "universal":
            lines, digest.rows = universal_circumstances(manifest), universal_headline(summary)
            if "patch" in manifest["settings"]:
                digest.files["Patch"] = folder.path / "perturbation.png"
        case "compare":
            lines, table = shared_circumstances(manifest), list(map(cells, summary["methods"]))
            digest.headings = list(table[0])
            digest.rows = [["\n".join(filter(None, c)) for c in row.values()] for row in table]
            digest.caption = (
                "Ranges are 95% intervals. F and B: forward and backward passes per image."
            )
        case _:
            lines, digest.rows = [("Model", title) for title in summary["models"]], []
            for line in summary["table"]:
                (first, _), *pairs = reproduction.cells(line).items()
                texts = (f"{ours} ({theirs})" if theirs else ours for _, (ours, theirs) in pairs)
                digest.rows.append([line["data"], line["method"], *texts])
            digest.headings = ["Data", first, *(heading for heading, _ in pairs)]
            digest.caption = "The paper's value is in brackets."
            digest.verdict = reproduction.clamp_finding(summary)
    digest.circumstances += [f"{name}: {text}" for name, text in lines]
    return digest
