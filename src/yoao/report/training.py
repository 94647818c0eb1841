"""The page of `yoao train`."""

from collections.abc import Mapping, Sequence

from matplotlib.ticker import MaxNLocator

from yoao.core.figures import budget_text
from yoao.report.detection import detection_headline
from yoao.report.evaluation import evaluation_headline
from yoao.report.page import data_url, render
from yoao.report.plots import as_png, new_figure
from yoao.report.summary import model_title
from yoao.store.run_folder import RunFolder


def write_training_report(folder: RunFolder) -> None:
    manifest, summary = folder.manifest(), folder.summary()
    evaluation, settings = RunFolder(folder.path / "evaluation"), manifest["settings"]
    used = settings["training"] | {key: summary[key] for key in ("learning_rate", "augment")}
    used = settings["options"] | {name: value for name, value in used.items() if value is not None}
    detects = "map_clean" in summary
    headline = detection_headline if detects else evaluation_headline
    render(
        folder,
        "train.html",
        figures=headline(evaluation.summary(), evaluation.manifest())[:-1],
        curves=data_url(plot_history(summary["history"], summary["best_epoch"], detects)),
        circumstances=[
            ("Model", model_title(manifest)),
            ("Data", f"{manifest['data']}, {summary['training_count']} inputs"),
            ("Evaluated on", evaluation.manifest()["data"]),
            ("Preprocessing", manifest["preprocessing"]),
            ("Normalisation", manifest["normalization"]),
            ("Recipe", f"{settings['method']}, {settings['norm']} {budget_text(settings['eps'])}"),
            ("Settings", ", ".join(f"{name} {value}" for name, value in used.items())),
            ("Seed", str(settings["seed"])),
        ],
    )


def plot_history(history: Sequence[Mapping[str, float]], best_epoch: int, detects: bool) -> bytes:
    figure = new_figure(5.6, 5)
    accuracy, loss = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    epochs = [line["epoch"] for line in history]
    keys = ("map_clean", "map_attacked") if detects else ("clean_accuracy", "robust_accuracy")
    for key, label in zip(keys, ("clean", "under attack"), strict=True):
        accuracy.plot(epochs, [100 * line[key] for line in history], ".-", label=label)
    accuracy.axvline(best_epoch, color="grey", linestyle=":", label="kept")
    accuracy.set(ylabel=f"held-out {'mAP' if detects else 'accuracy'}, %", ylim=(0, 101))
    accuracy.legend(frameon=False)
    loss.plot(epochs, [line["loss"] for line in history], ".-")
    loss.set(xlabel="epoch", ylabel="training loss")
    loss.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in accuracy, loss:
        axes.grid(alpha=0.3)
    return as_png(figure)
