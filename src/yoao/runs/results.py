"""What the Python calls and `load_run` return."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from yoao.core import result as core
from yoao.core.diagnostics import Diagnostics
from yoao.core.errors import InputError
from yoao.core.figures import budget_text
from yoao.core.records import OBJECT_COUNTS, Box
from yoao.data.depth import SHALLOW
from yoao.data.patches import applied, no_detector
from yoao.evaluation.checks import Check
from yoao.evaluation.config import EvaluationConfig
from yoao.evaluation.verdict import judge
from yoao.report.evaluation import plot_evaluation
from yoao.report.plots import DISTANCE_SLACK
from yoao.runs.examples import Examples, ReadInputs, places_of
from yoao.runs.view import PRECISIONS, View, as_attack, data_frame, part_of
from yoao.store.finished import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class PerInput(View):
    """A result with an entry for each input."""

    if TYPE_CHECKING:
        adversarial: Any
        status: Any

    @property
    def success_rate(self) -> float | None:
        """The share of the attacked inputs that are fooled. None if none was attacked."""
        return self._run.summary["success_rate"]

    @property
    def figures(self) -> dict[str, Tensor]:
        """The task's own columns, before and after, with an entry for each input."""
        rows = [record.figures for record in self._run.records]
        return {
            name: torch.tensor([math.nan if row[name] is None else row[name] for row in rows])
            for name in (rows[0] if rows else ())
        }

    def __len__(self) -> int:
        return len(self.status)

    def __getitem__(self, index: Any) -> Self:
        """The result for some inputs: by an integer, a slice, a list of places or a mask."""
        places = places_of(index, len(self))
        run = part_of(self._run, places)

        def chosen(values: Any) -> Any:
            if isinstance(values, Examples):
                return values.at(places)
            return values[places] if isinstance(values, Tensor) else [values[p] for p in places]

        own = {
            n: chosen(v) for n, v in vars(self).items() if isinstance(v, Tensor | list | Examples)
        }
        figures = {name: run.summary[name] for name in vars(self).keys() & run.summary.keys()}
        figures.pop("survival", None)  # The summary has its mean.
        return replace(self, **own, **figures, _run=run)

    def in_memory(self) -> Self:
        """With all the examples of a run folder read into `adversarial`."""
        return replace(self, **{"adversarial": self.adversarial[:]})


@dataclass(frozen=True, repr=False)
class Result(core.Result, PerInput):
    """What `attack` found: an entry for each input, in their order, and the threat.

    docs/python.md describes each field, and docs/notebook.md what can be done with them.

    Example:
        >>> result = yoao.attack(model, images, labels)
        >>> result.success_rate, result.distance[result.success].median()
        >>> result[result.success].to_pandas()
    """


@dataclass(frozen=True, repr=False)
class Detection(PerInput):
    """What `detect` found: an entry for each image, the run's figures, and the threat.

    docs/detectors.md describes each field. A part of it has its own counts, and no mAP.

    Example:
        >>> found = yoao.detect(detector, "photos/", eps=4 / 255)
        >>> found.map_clean, found.map_attacked, found.after[0]["boxes"]
    """

    adversarial: list[Tensor]
    status: list[str]
    success: Tensor
    distance: Tensor
    before: list[dict[str, Tensor]]
    after: list[dict[str, Tensor]]
    steps: Tensor
    forwards: Tensor
    backwards: Tensor
    survival: Tensor | None
    map_clean: float | None
    map_attacked: float | None
    map50_clean: float | None
    map50_attacked: float | None
    objects: int
    objects_left: int
    clean_detections: int
    detections: int
    norm: str
    eps: float | None
    levels: int | None

    def __repr__(self) -> str:
        counts = core.status_counts(self.status)
        return f"Detection({counts}, mAP {self.map_clean} to {self.map_attacked})"


@dataclass(frozen=True, repr=False)
class Evaluation(View):
    """What `evaluate` found: the robust accuracy, whether it can be trusted, and the examples.

    docs/evaluating.md describes each field. `eps` is the largest budget.

    Example:
        >>> report = yoao.evaluate(model, images, labels, eps=[2 / 255, 8 / 255])
        >>> report.robust_accuracy, report.reliable, report.accuracy_at(4 / 255)
    """

    verdict: str
    reliable: bool
    passed: bool | None
    clean_accuracy: float | None
    clean_interval: tuple[float, float] | None
    robust_accuracy: float | None
    robust_interval: tuple[float, float] | None
    budgets: dict[float, float]
    median_distance: float | None
    eight_bit: int | None
    checks: list[Check]
    stages: list[dict[str, Any]]
    result: Result
    norm: str
    eps: float | None
    levels: int | None
    # The least distance of each input, from a search that is run when it is first needed.
    _nearest: Callable[[], Tensor] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return f"Evaluation({self.verdict})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_nearest": None}  # The model stays behind.

    @property
    def success_rate(self) -> float | None:
        """The share of the attacked inputs that are broken, at the largest budget."""
        return self.result.success_rate

    @property
    def metrics_by_budget(self) -> dict[float, dict[str, float | None]]:
        """As `metrics`, which are those of the largest budget."""
        lines = self._run.summary["budgets"]
        return {line["eps"]: line["metrics"] for line in lines if "metrics" in line}

    def __getitem__(self, index: Any) -> Result:
        """The examples of some inputs, as `result[index]`."""
        return self.result[index]

    def in_memory(self) -> Self:
        """With all the examples of a run folder read into `result.adversarial`."""
        return replace(self, result=self.result.in_memory())

    def accuracy_at(self, distance: float) -> float:
        """The share of the inputs that are right, and hold within `distance`.

        After a run with budgets, the first call for another distance searches the broken inputs
        for their nearest examples, so the model must be as it was.

        Raises:
            InputError: `distance` is beyond the largest budget, or the model is not at hand.
        """
        for eps, accuracy in self.budgets.items():
            if math.isclose(distance, eps, rel_tol=1e-6):
                return accuracy
        if "accuracy_metric" in self._run.summary:
            raise InputError(f"Nothing was searched at {budget_text(distance)}; add it to eps.")
        return int((self._distances(distance) > distance * DISTANCE_SLACK).sum()) / len(self.result)

    def _distances(self, reach: float) -> Tensor:
        """Of the attacked inputs, tight up to `reach`."""
        records = list(self._run.records)
        distances = torch.tensor([record.closest for record in records], dtype=torch.float64)
        if self.budgets and reach > 0:
            if reach > max(self.budgets) or self._nearest is None:
                raise InputError(
                    f"Nothing was searched at a distance of {budget_text(reach)}; add it to "
                    "eps, or leave eps out for the whole curve."
                )
            distances = distances.minimum(self._nearest().cpu())
        return distances[torch.tensor([record.attacked for record in records])]

    def plot(self, curve: bool = False) -> "Figure":
        """Accuracy against distance: a point for each budget, or without budgets the whole curve.

        Args:
            curve: Also draw the curve up to the largest budget, from `accuracy_at`'s search.
        """
        if not (curve and self.budgets):
            return super().plot()
        if self._nearest is None:
            raise InputError("The curve needs the model; evaluate it again, or leave eps out.")
        return plot_evaluation(self._run, self._distances(max(self.budgets)).tolist())


@dataclass(frozen=True)
class Universal(View):
    """What `universal` found: one perturbation, its fooling rate and its threat.

    docs/universal.md describes each field.

    Example:
        >>> fitted = yoao.universal(model, images, eps=10 / 255)
        >>> fitted.fooling_rate, model(fitted.apply(other_images))
    """

    perturbation: Tensor = field(repr=False)
    fooling_rate: float | None
    noise_rate: float | None
    count: int
    bounds: tuple[float, float] | None
    norm: str
    eps: float | None
    levels: int | None
    patch: float | None = None  # its share of the area, if `perturbation` is a patch's pixels
    _locate: Callable[[Any], list[Tensor]] | None = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_locate": None}  # The detector stays behind.

    def apply(self, images: Any, boxes: Sequence[Any] | None = None, *, seed: int = 0) -> Any:
        """The images with the perturbation added, within the bounds, or with the patch on them.

        Args:
            images: A batch. For a patch they may have any size, and be a list.
            boxes: For each image, (n, 4) corners of the objects that each get the patch. By
                default it goes anywhere, or for a detector on the objects that it finds.
            seed: For the patch's place, angle and size.
        """
        if self.patch and self.bounds:
            locate = (self._locate or no_detector) if "goal" in self._run.settings else None
            how = self.perturbation, self.patch, self.bounds, self.levels
            return applied(images, *how, locate if boxes is None else boxes, seed)
        moved = images + self.perturbation.to(images.device)
        return moved.clamp(*self.bounds) if self.bounds else moved


@dataclass(frozen=True)
class Training(View):
    """What `train` did: the figures of each epoch, and the evaluation of the weights it kept.

    Example:
        >>> done = yoao.train(model, images, labels, eps=8 / 255)
        >>> done.evaluation.robust_accuracy, done.plot()
    """

    history: list[dict[str, float]] = field(repr=False)
    best_epoch: int
    evaluation: Evaluation | Detection

    def to_pandas(self) -> Any:
        """A DataFrame with a row per epoch. It needs pandas."""
        return data_frame(self.history)


@dataclass(frozen=True, repr=False)
class Comparison(View):
    """What `compare` found: a line of figures and a `Result` for each method and budget.

    Example:
        >>> table = yoao.compare(model, images, labels, methods=["fgsm", "pgd"], eps=8 / 255)
        >>> table.to_pandas(), table["pgd"].success_rate
    """

    lines: list[dict[str, Any]]  # the rows of compare.csv
    results: dict[str, Result]  # by "pgd", or with several budgets by "pgd@0.0313725"

    def __repr__(self) -> str:
        return f"Comparison({', '.join(self.results)})"

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, cell: str | int) -> Result:
        return self.results[cell] if isinstance(cell, str) else [*self.results.values()][cell]

    def in_memory(self) -> Self:
        """With all the examples of a run folder read."""
        return replace(self, results={n: result.in_memory() for n, result in self.results.items()})

    def to_pandas(self) -> Any:
        """A DataFrame with a row per method and budget, as in compare.csv. It needs pandas."""
        table = data_frame(self.lines)
        return table.astype({n: float for n in table if table[n].isna().all()})


@dataclass(frozen=True)
class Reproduction(View):
    """What `yoao reproduce` measured, beside the paper's figures."""

    table: list[dict[str, Any]] = field(repr=False)

    def to_pandas(self) -> Any:
        """A DataFrame with the rows of table1.csv. It needs pandas."""
        return data_frame(self.table)


def result_of(
    run: Run, inputs: ReadInputs | None = None, nearest: Callable[[Result], Tensor] | None = None
) -> Any:
    """`nearest` finds the least distances, for an evaluation with budgets."""
    command, summary = run.manifest["command"], run.summary
    if command == "reproduce":
        return Reproduction(summary["table"], _run=run)
    if command == "train":
        evaluation = result_of(run.parts["evaluation"], inputs, nearest)
        return Training(summary["history"], summary["best_epoch"], evaluation, _run=run)
    if command == "compare":
        results = {n.removeprefix("methods/"): result_of(p, inputs) for n, p in run.parts.items()}
        return Comparison(summary["methods"], results, _run=run)
    run = replace(run, records=list(run.records))
    if command == "universal":
        assert run.perturbation is not None
        rates, bounds = (summary["fooling_rate"], summary["noise_rate"]), run.settings["bounds"]
        count, bounds = summary["fooled"] + summary["not_fooled"], bounds and tuple(bounds)
        own: dict[str, Any] = threat_of(run) | {"patch": run.settings.get("patch")}
        return Universal(
            run.perturbation, *rates, summary.get("objects", count), bounds, **own, _run=run
        )
    if command == "evaluate":
        run = run if "accepted" in summary else judged_again(run)
        return evaluation_of(run, result_of(as_attack(run), inputs), nearest)
    fields = vars(run.result) if run.result else stored_fields(run, inputs)
    if command == "detect":
        return detection_of(run, fields)
    return Result(**fields, _run=run)


def threat_of(run: Run) -> dict[str, Any]:
    threat = {name: run.settings[name] for name in ("norm", "eps", "levels")}
    if threat["levels"] == "auto":
        files = [record.image for record in run.records if record.image]
        threat["levels"] = SHALLOW if files and all(f.endswith(".png") for f in files) else None
    return threat


def stored_fields(run: Run, inputs: ReadInputs | None) -> dict[str, Any]:
    """Those of `Result`, from the records of a folder."""

    def column(name: str, missing: float) -> Tensor:
        values = (getattr(record, name) for record in run.records)
        kind = torch.float32 if isinstance(missing, float) else torch.long
        return torch.tensor([missing if value is None else value for value in values], dtype=kind)

    files, stacked = [record.image for record in run.records], run.manifest["command"] != "detect"
    if any(files):
        blank = torch.empty_like(run.images[next(filter(None, files))])
    else:
        dtype = torch.float64 if "float64" in run.manifest.get("dtype", "") else torch.float32
        blank = torch.empty(run.manifest.get("shape") or (0,), dtype=dtype)
    whole = "label", "clean_class", "predicted", "steps", "forwards", "backwards"
    return {
        "adversarial": Examples(run.images, files, range(len(files)), blank, inputs, stacked),
        "status": [record.status for record in run.records],
        "success": torch.tensor([record.status == "fooled" for record in run.records]),
        **{name: column(name, -1) for name in whole},
        **{name: column(name, math.nan) for name in ("distance", "confidence", "clean_confidence")},
        "survival": survival_in(run),
        **threat_of(run),
    }


def survival_in(run: Run) -> Tensor | None:
    if "survive" not in run.settings:
        return None
    shares = (record.figures["survival"] for record in run.records)
    return torch.tensor([math.nan if share is None else share for share in shares])


def judged_again(run: Run) -> Run:
    """An evaluation of the first release, under today's checks, which doubt its search."""
    settings, summary = run.settings, run.summary
    plan = EvaluationConfig.resolve(
        settings["norm"], settings["budgets"], settings["effort"], *summary["thresholds"],
        bounds=settings["bounds"],
    )  # fmt: skip
    figures = judge(run.records, Diagnostics(**summary["findings"]), plan, summary)
    return replace(run, summary=summary | figures)


def evaluation_of(
    run: Run, result: Result, nearest: Callable[[Result], Tensor] | None
) -> Evaluation:
    summary = run.summary
    plain = "verdict", "reliable", "passed", "clean_accuracy", "robust_accuracy", "eight_bit"
    fields = {name: summary[name] for name in (*plain, "stages", "median_distance")}
    fields |= {n: summary[n] and tuple(summary[n]) for n in ("clean_interval", "robust_interval")}
    return Evaluation(
        **fields, **threat_of(run), result=result,
        budgets={line["eps"]: line["robust_accuracy"] for line in summary["budgets"]},
        checks=[Check(**check | {"inputs": list(check["inputs"])}) for check in summary["checks"]],
        _nearest=cache(partial(nearest, result)) if nearest and summary["budgets"] else None,
        _run=run,
    )  # fmt: skip


def detection_of(run: Run, fields: dict[str, Any]) -> Detection:
    boxes = defaultdict(list)
    for box in run.boxes:
        boxes[box.id, box.stage].append(box)
    before, after = (
        [as_tensors(boxes[record.id, stage]) for record in run.records]
        for stage in ("clean", "attacked")
    )
    shared = "adversarial", "success", "distance", "steps", "forwards", "backwards", "survival"
    return Detection(
        status=[record.status for record in run.records], before=before, after=after,
        **{name: fields[name] for name in shared}, **threat_of(run),
        **{name: run.summary[name] for name in (*PRECISIONS, *OBJECT_COUNTS)}, _run=run,
    )  # fmt: skip


def as_tensors(boxes: Sequence[Box]) -> dict[str, Tensor]:
    return {
        "boxes": torch.tensor([[b.left, b.top, b.right, b.bottom] for b in boxes]).view(-1, 4),
        "labels": torch.tensor([box.label for box in boxes], dtype=torch.long),
        "scores": torch.tensor([box.score for box in boxes]),
    }
