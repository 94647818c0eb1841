"""The commands' options, as typed. Each is declared here once, and nothing here imports torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

ATTACK, MODEL, LABELS, ENGINE = "The attack", "Feeding the model", "Labels", "Running"
TRAINING, TASK, TABLES = "Training", "Other tasks than classification", "Tables of features"


def option(text: str, metavar: str | None = None, panel: str | None = None, name: str = "") -> Any:
    names = [name] if name else []
    return Option(*names, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


Overwrite = Annotated[bool, option("Replace an earlier run in --out.", name="--overwrite")]
Workers = Annotated[int, option("Processes, such as one for each GPU.", "N", ENGINE)]
Test = Annotated[Path | None, option("Score on this, not on a split or part of --data.", "PATH")]
AnnotationFile = Annotated[
    Path | None, option("A detector's objects, as COCO JSON.", "FILE", LABELS)
]
Survive = Annotated[
    str | None, option("Outlast this, such as jpeg:50-95,resize:0.7-1.15", "STEPS", ATTACK)
]
Levels = Annotated[
    str, option("auto is the files' grid; none is continuous.", "auto|256|none", ATTACK)
]


Precision = Annotated[str, option("full never uses bfloat16.", "auto|full", ENGINE)]
BatchSize = Annotated[int | None, option("By default, what fits.", "N", ENGINE)]


@dataclass(frozen=True, kw_only=True)
class FolderOptions:
    out: Annotated[Path, option("The run folder. The same command goes on with it.", "DIR")]
    overwrite: Overwrite = False
    device: Annotated[str | None, option("By default a GPU, if any.", "cpu|cuda", ENGINE)] = None
    seed: Annotated[int, option("0 by default.", "N", ENGINE)] = 0
    progress: Annotated[bool | None, option("By default, in a terminal.", None, ENGINE)] = None


@dataclass(frozen=True, kw_only=True)
class JobOptions(FolderOptions):
    model: Annotated[str, option("timm:NAME, hf:OWNER/NAME, FILE.py:FUNCTION and more.", "SPEC")]
    data: Annotated[Path, option("Images, a table, an array file, or a name.", "PATH")]
    limit: Annotated[
        int | None, option("Take N images: the first, unless they are sorted.", "N")
    ] = None
    weights: Annotated[Path | None, option("Load these into the model.", "FILE", MODEL)] = None


@dataclass(frozen=True, kw_only=True)
class InputOptions(JobOptions):
    normalize: Annotated[str | None, option("Such as .5,.5,.5:.2,.2,.2", "MEAN:STD", MODEL)] = None
    bounds: Annotated[str, option("Black and white; 0,1 by default.", "LOW,HIGH", MODEL)] = "0,1"
    size: Annotated[int | None, option("Resize and crop to N x N.", "N", MODEL)] = None
    class_names: Annotated[
        str | None, option("For zero-shot classes of a CLIP-like model.", "A,B|FILE.txt", MODEL)
    ] = None
    prompt: Annotated[str | None, option("With {} for each of those.", "TEXT", MODEL)] = None

    labels: Annotated[Path | None, option("A table or .npy for --data.", "FILE", LABELS)] = None
    image_column: Annotated[str | None, option("In a table.", "NAME", LABELS)] = None
    label_column: Annotated[str | None, option("In a table; or several.", "NAME", LABELS)] = None
    label_offset: Annotated[int, option("-1 for labels that count from 1.", "N", LABELS)] = 0

    precision: Precision = "auto"


@dataclass(frozen=True, kw_only=True)
class TaskOptions(InputOptions):
    task: Annotated[
        str | None, option("multilabel, regression, segmentation, embedding...", "NAME", TASK)
    ] = None
    task_options: Annotated[
        list[str] | None, option("Such as tolerance=2.", "NAME=VALUE", TASK, "--task-option")
    ] = None

    features: Annotated[str | None, option("The model's columns, in order.", "A,B", TABLES)] = None
    ranges: Annotated[Path | None, option("A table of feature, low, high.", "FILE", TABLES)] = None


@dataclass(frozen=True, kw_only=True)
class RunOptions(TaskOptions):
    whole: Annotated[
        str | None, option("These stay whole; by default all that are.", "A,B|none", TABLES)
    ] = None
    fixed: Annotated[str | None, option("These may not change.", "A,B", TABLES)] = None
    extras: Annotated[str | None, option("Columns to pass by keyword.", "A,B", TABLES)] = None

    mask: Annotated[Path | None, option("White where pixels may change.", "IMAGE", ATTACK)] = None
    levels: Levels = "auto"
    substitute: Annotated[
        list[str] | None, option("Its gradients stand in; repeat for several.", "SPEC", ATTACK)
    ] = None
    queries: Annotated[int | None, option("A cap on each input's passes.", "N", ATTACK)] = None

    batch_size: BatchSize = None
    workers: Workers = 1


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    norm: Annotated[str | None, option("l2, linf, l1 or l0.", "N", ATTACK)] = None
    eps: Annotated[str | None, option("The budget, such as 0.5 or 8/255.", "E", ATTACK)] = None
    steps: Annotated[int | None, option("The most iterations.", "K", ATTACK)] = None
    targets: Annotated[
        str | None, option("The class, tags or values to arrive at.", "INDEX|NAME|FILE", ATTACK)
    ] = None
    options: Annotated[
        list[str] | None, option("A method's own option.", "NAME=VALUE", ATTACK, name="--option")
    ] = None


@dataclass(frozen=True, kw_only=True)
class MethodOptions(SearchOptions, RunOptions):
    confidence: Annotated[float | None, option("Its least probability.", "P", ATTACK)] = None
    cache: Annotated[Path | None, option("Keep first gradients here.", "DIR", ENGINE)] = None
    cache_gb: Annotated[float, option("The cache's size; 2 by default.", "GB", ENGINE)] = 2.0


@dataclass(frozen=True, kw_only=True)
class AttackOptions(MethodOptions):
    """Attack a model on some images, and write the examples and a report."""

    method: Annotated[str | None, option("once (the default), tight, pgd and more.", "M")] = None
    full_size: Annotated[
        bool, option("Attack each photo at its own resolution.", None, ATTACK, "--full-size")
    ] = False
    survive: Survive = None


@dataclass(frozen=True, kw_only=True)
class CompareOptions(MethodOptions):
    """Run several methods on the same images, and set them side by side."""

    methods: Annotated[str, option("Such as once,tight,pgd.", "A,B,C")]
    transfer: Annotated[list[str] | None, option("Also try the examples on it.", "SPEC")] = None
    eps: Annotated[str | None, option("Such as 8/255, or 2/255,8/255.", "E", ATTACK)] = None


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(RunOptions):
    """Measure the share of the images that hold within a budget, and check that figure."""

    levels: Levels = "none"
    survive: Survive = None
    norm: Annotated[str, option("linf (the default), l2 or l1.", "N")] = "linf"
    eps: Annotated[
        list[str] | None, option("Such as 8/255, or 2/255,4/255. Without it, the curve.", "E")
    ] = None
    effort: Annotated[float, option("A factor on the time; 1 by default.", "X")] = 1.0
    expected_accuracy: Annotated[float | None, option("On clean images.", "SHARE")] = None
    fail_under: Annotated[float | None, option("Exit with 1 below this.", "SHARE")] = None
    accept: Annotated[list[str] | None, option("Let this check's doubt pass.", "NAME")] = None
    json: Annotated[bool, option("Print summary.json in place of the table.", name="--json")] = (
        False
    )


@dataclass(frozen=True, kw_only=True)
class DetectOptions(SearchOptions, JobOptions):
    """Attack an object detector, and write the examples, its mAP and a report."""

    data: Annotated[Path, option("An image, or a folder of them.", "PATH")]
    annotations: AnnotationFile = None
    goal: Annotated[
        str, option("untargeted (the default), vanish, mislabel or fabricate.", "G")
    ] = "untargeted"
    method: Annotated[str | None, option("By default once, or with --eps anneal.", "M")] = None
    classes: Annotated[
        list[str] | None, option("Only these, such as person,car.", "A,B", ATTACK)
    ] = None
    box: Annotated[
        str | None, option("One object: top, or its corners.", "top|L,T,R,B", ATTACK)
    ] = None
    mask: Annotated[
        Path | None, option("White where pixels may change.", "IMAGE|DIR|objects", ATTACK)
    ] = None
    threshold: Annotated[float, option("The score that counts; 0.5 by default.", "S", ATTACK)] = 0.5
    survive: Survive = None
    queries: Annotated[int | None, option("A cap on each image's passes.", "N", ATTACK)] = None
    workers: Workers = 1
    precision: Precision = "auto"
    batch_size: BatchSize = None


@dataclass(frozen=True, kw_only=True)
class TrainOptions(TaskOptions):
    """Train a model to be robust, and evaluate it."""

    eps: Annotated[str | None, option("The budget, such as 0.3 or 8/255.", "E")] = None
    norm: Annotated[str, option("linf (the default) or l2.", "N")] = "linf"
    recipe: Annotated[str, option("once (the default), pgd, trades and more.", "R")] = "once"
    test: Test = None
    annotations: AnnotationFile = None
    test_annotations: Annotated[Path | None, option("Those of --test.", "FILE", LABELS)] = None

    epochs: Annotated[int, option("10 by default.", "N", TRAINING)] = 10
    batch_size: Annotated[
        int | None, option("Over all workers; 128, or 8 for a detector.", "N", TRAINING)
    ] = None
    learning_rate: Annotated[float | None, option("Its peak.", "X", TRAINING)] = None
    weight_decay: Annotated[float, option("0.01 by default.", "X", TRAINING)] = 0.01
    augment: Annotated[str, option("auto, shift-flip, shift or none.", "KIND", TRAINING)] = "auto"
    held_out: Annotated[int | None, option("The images to watch.", "N", TRAINING)] = None
    classes: Annotated[int | None, option("A new head for a hub model.", "N", TRAINING)] = None
    from_scratch: Annotated[
        bool, option("Draw the weights afresh.", None, TRAINING, "--from-scratch")
    ] = False
    options: Annotated[
        list[str] | None, option("A recipe's own option.", "NAME=VALUE", TRAINING, name="--option")
    ] = None
    workers: Workers = 1


@dataclass(frozen=True, kw_only=True)
class UniversalOptions(InputOptions):
    """Fit one perturbation or patch to many images, or try a saved one on others."""

    eps: Annotated[str | None, option("The budget, such as 10/255.", "E")] = None
    norm: Annotated[str, option("linf (the default) or l2.", "N")] = "linf"
    method: Annotated[str, option("gradient (the default), deepfool, once...", "M")] = "gradient"
    targets: Annotated[str | None, option("The class to arrive at.", "INDEX|NAME")] = None
    epochs: Annotated[int | None, option("Passes over the images.", "N")] = None
    test: Test = None
    patch: Annotated[float | None, option("Fit a patch of this share of the area.", "SHARE")] = None
    goal: Annotated[str | None, option("For your own adapter of a detector.", "vanish")] = None
    classes: Annotated[list[str] | None, option("A detector's objects to hide.", "A,B")] = None
    threshold: Annotated[float | None, option("A detector's; 0.5 by default.", "S")] = None
    perturbation: Annotated[Path | None, option("Score this one on all of --data.", "FILE")] = None


@dataclass(frozen=True)
class ReportOptions:
    """Rebuild the reports of run folders. Several runs on the same images are also compared."""

    folders: Annotated[list[Path], Argument(metavar="DIR...", show_default=False)]
    out: Annotated[Path | None, option("For the comparison; else the first DIR.", "FILE")] = None


@dataclass(frozen=True, kw_only=True)
class ReproduceOptions(FolderOptions):
    """Train the paper's models, and make its Table 1 and Figures 6 to 9."""

    data: Annotated[Path | None, option("Holds the data sets, or will.", "ROOT")] = None
    model: Annotated[str | None, option("An accurate CIFAR-10 model.", "SPEC")] = None
    cache: Annotated[Path | None, option("Keep the trained models here.", "DIR", ENGINE)] = None
    quick: Annotated[bool, option("Narrow models and 100 images.", name="--quick")] = False


@dataclass(frozen=True)
class DemoOptions:
    """Fool a pretrained ResNet-18 on a few public-domain photos."""

    out: Annotated[Path | None, option("The run folder; yoao-demo by default.", "DIR")] = None
    overwrite: Overwrite = False
