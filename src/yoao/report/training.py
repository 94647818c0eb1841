"""The page and the plot of a training."""

from typing import TYPE_CHECKING, Any

from yoao.core.figures import budget_text
from yoao.data.outputs import WEIGHTS
from yoao.report.detection import detection_headline
from yoao.report.evaluation import evaluation_headline
from yoao.report.plots import as_url, new_figure
from yoao.report.summary import model_title
from yoao.store.finished import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def content(run: Run, most: int) -> dict[str, Any]:
    manifest, summary, settings = run.manifest, run.summary, run.settings
    evaluation = run.parts["evaluation"]
    used = settings["training"] | {key: summary[key] for key in ("learning_rate", "augment")}
    used = settings["options"] | {name: value for name, value in used.items() if value is not None}
    detects = "map_clean" in summary
    headline = detection_headline if detects else evaluation_headline
    return {
        "figures": headline(evaluation.summary, evaluation.manifest)[:-1],
        "curves": as_url(plot_history(run)),
        "has_weights": bool(run.folder and (run.folder.path / WEIGHTS).exists()),
        "circumstances": [
            ("Model", model_title(manifest)),
            ("Data", f"{manifest['data']}, {summary['training_count']} inputs"),
            ("Evaluated on", evaluation.manifest["data"]),
            ("Preprocessing", manifest["preprocessing"]),
            ("Normalisation", manifest["normalization"]),
            ("Recipe", f"{settings['method']}, {settings['norm']} {budget_text(settings['eps'])}"),
            ("Settings", ", ".join(f"{name} {value}" for name, value in used.items())),
            ("Seed", str(settings["seed"])),
        ],
    }


def plot_history(run: Run) -> "Figure":
    history, detects = run.summary["history"], "map_clean" in run.summary
    figure = new_figure(5.6, 5)
    accuracy, loss = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    epochs = [line["epoch"] for line in history]
    keys = [key for key in history[0] if key not in ("epoch", "loss", "seconds")]
    cosines = "clean_cosine" in keys
    for key, label in zip(keys, ("clean", "under attack"), strict=True):
        accuracy.plot(
            epochs, [(1 if cosines else 100) * line[key] for line in history], ".-", label=label
        )
    accuracy.axvline(run.summary["best_epoch"], color="grey", linestyle=":", label="kept")
    if cosines:
        lowest = min(0, *(line[key] for line in history for key in keys))
        accuracy.set(ylabel="held-out cosine to the original", ylim=(lowest, 1.01))
    else:
        accuracy.set(ylabel=f"held-out {'mAP' if detects else 'accuracy'}, %", ylim=(0, 101))
    accuracy.legend(frameon=False)
    loss.plot(epochs, [line["loss"] for line in history], ".-")
    loss.set(xlabel="epoch", ylabel="training loss")
    loss.xaxis.get_major_locator().set_params(integer=True)
    for axes in accuracy, loss:
        axes.grid(alpha=0.3)
    return figure
