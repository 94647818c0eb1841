"""Figures 6 to 9."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from yoao.data.pictures import to_picture
from yoao.report.page import difference_picture
from yoao.report.plots import as_png, new_figure
from yoao.runs.reproduction.experiments import MAX_ITERS, ONE_STEP, Subject


def against_max_iter(curves: Sequence[Mapping[str, Any]], models: Sequence[str]) -> bytes:
    """Time above and success below, with a column for each model."""
    figure = new_figure(4 * len(models) + 0.5, 6)
    for (times, rates), model in zip(
        figure.subplots(2, len(models), sharex=True, squeeze=False).T, models, strict=True
    ):
        for method, marker in zip(ONE_STEP, "os^D", strict=True):
            points = [p for p in curves if (p["model"], p["method"]) == (model, method)]
            times.plot(
                MAX_ITERS, [1000 * p["seconds"] for p in points], marker=marker, label=method
            )
            rates.plot(MAX_ITERS, [100 * p["success_rate"] for p in points], marker=marker)
        times.set(ylabel="milliseconds per image", ylim=(0, None))
        times.set_title(model, fontsize="medium", parse_math=False, wrap=True)
        rates.set(xlabel="max-iter", ylabel="success, %", ylim=(0, 103), xticks=MAX_ITERS)
        for axes in times, rates:
            axes.grid(alpha=0.3)
    figure.legend(*times.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return as_png(figure)


def examples(subject: Subject, names: Sequence[str], count: int) -> bytes:
    """For each image a row of examples at max-iter 1, and under it their differences."""
    originals = subject.images[:count].cpu()
    figure = new_figure(2 * (1 + len(ONE_STEP)), 4.3 * len(originals))
    grid = figure.subplots(2 * len(originals), 1 + len(ONE_STEP))

    def draw(row: int, column: int, image: Tensor, title: str) -> None:
        grid[row, column].imshow(to_picture(image), interpolation="nearest")
        grid[row, column].set_title(title, fontsize="small", parse_math=False)

    for column, method in enumerate(ONE_STEP, 1):
        result, adversarial = subject.fool(method, 1, count)
        for row, (original, example) in enumerate(zip(originals, adversarial.cpu(), strict=True)):
            outcome = names[int(result.predicted[row])] if result.success[row] else "not fooled"
            difference, gain = difference_picture(original, example)
            size = float((example - original).norm())
            draw(2 * row, 0, original, f"original\n{names[int(result.clean_class[row])]}")
            draw(2 * row, column, example, f"{method}\n{outcome}")
            draw(2 * row + 1, column, difference, f"L2 {size:.2g} in pixels; × {gain:.3g}")
    for axes in grid.flat:
        axes.set_axis_off()
    return as_png(figure)
