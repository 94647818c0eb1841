"""The comparison job: several methods and budgets on the same inputs."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from yoao.attacks.build import all_targets, request_for, task_of
from yoao.attacks.config import AttackConfig, find_method
from yoao.attacks.method import Method
from yoao.attacks.runner import Runner
from yoao.core import intervals
from yoao.core.errors import InputError
from yoao.core.feed import Feed, checked_extras
from yoao.core.figures import budget_text
from yoao.core.goals import NOT_FOOLED
from yoao.core.network import Network
from yoao.core.oracle import Cost, Oracle
from yoao.core.outcome import only
from yoao.core.samples import Samples, working_dtype
from yoao.runs.chunks import ChunkRun, Done
from yoao.runs.job import Job, title_of
from yoao.runs.manifest import identify, manifest_of
from yoao.runs.view import carried
from yoao.store.finished import Run
from yoao.store.images import save_image
from yoao.store.results import as_text

RECHECK_BATCH = 32  # small enough for any model that could be attacked
MOST_BUDGETS = 64  # as for an evaluation
ORIGINALS_KEPT = 6  # the first attacked inputs, to set beside each method's examples
RESOLVED = "targets", "substitute", "levels", "features", "extras"  # by the job, for all cells
AS_CELL = {True: 1, False: 0, None: ""}
Row = dict[str, Any]
Judges = dict[str, Feed]  # each with its network
Verdicts = dict[str, list[bool | None]]  # each judge's, for each input


def comparison_settings(
    methods: Sequence[Any], norm: str | None, budgets: Sequence[Any], steps: int | None,
    options: Mapping[str, Mapping[str, Any]], transfers: bool, **shared: Any,
) -> list[AttackConfig]:  # fmt: skip
    """Each method's settings at each budget, all under one norm. `options` are by method."""
    given = {find_method(method)[0]: method for method in methods}
    if not given or len(given) < len(set(methods)):
        raise InputError("Give one or more methods, and each function a name of its own.")
    if not all(isinstance(own, Mapping) for own in options.values()):
        raise InputError("Give the options by method, as in {'pgd': {'steps': 40}}.")
    if unknown := [name for name in options if name not in given]:
        raise InputError(f"There are options for {unknown[0]!r}, which is none of the methods.")
    if len(budgets) > MOST_BUDGETS:
        raise InputError(f"Give at most {MOST_BUDGETS} budgets.")
    found = {name: find_method(method)[1] for name, method in given.items()}
    # A budget without a norm is left to be refused where it has two meanings.
    norm = norm or (None if budgets else common_norm(found))

    def resolve(name: str, eps: Any) -> AttackConfig:
        rest, known = dict(options.get(name, {})), found[name].options
        usual = {"norm": norm, "eps": eps, "steps": steps if "steps" in known else None}
        own = [rest.pop(key, value) for key, value in usual.items()]
        if transfers and "early_stop" in known and rest.setdefault("early_stop", False):
            raise InputError(
                f"An attack that stops early understates transfer; leave {name}.early_stop out."
            )
        own[2] = own[2] if "steps" in known or callable(given[name]) else None
        # A cap on queries leaves the methods that take gradients as they are.
        capped = shared | ({"queries": None} if found[name].needs == "gradients" else {})
        return AttackConfig.resolve(given[name], own[0], own[1], own[2], rest, **capped)

    if not budgets:
        free = [resolve(name, None).eps for name in given if "eps" not in options.get(name, {})]
        budgets = [min((eps for eps in free if eps is not None), default=None)]
    table = [one_threat([resolve(name, eps) for name in given]) for eps in budgets]
    by_budget = sorted({row[0].eps: row for row in table}.items())
    return [settings for _, row in by_budget for settings in row]


def one_threat(every: list[AttackConfig]) -> list[AttackConfig]:
    if len(threats := {(s.norm.name, s.eps): s.name for s in every}) > 1:
        found = ", ".join(
            f"{name} has {norm} {'without a budget' if eps is None else budget_text(eps)}"
            for (norm, eps), name in threats.items()
        )
        raise InputError(
            f"One table holds one threat, but {found}; give --norm and --eps for all methods, "
            "or make a run for each threat."
        )
    return every


def common_norm(methods: dict[str, Method]) -> str:
    """The first that all have. Methods that need a budget choose first."""
    choosers = sorted(methods.values(), key=lambda method: not any(method.norms.values()))
    for norm in choosers[0].norms:
        if all(norm in method.norms for method in choosers):
            return norm
    found = "; ".join(f"{name}: {', '.join(method.norms)}" for name, method in methods.items())
    raise InputError(f"These methods share no norm ({found}); make a run for each norm.")


def run_comparison(job: Job, every: list[AttackConfig], transfer: Sequence[Any]) -> Done:
    """Each cell, a method at a budget, is an attack of its own, in memory or in its own folder."""
    folder, budgets = job.folder, list(dict.fromkeys(settings.eps for settings in every))
    first, cells = job.resolved(every[0]), {}
    for settings in every:
        name = re.sub(r"[^\w-]", "", settings.name)
        name += f"@{settings.eps:.6g}" if len(budgets) > 1 else ""
        shared = {key: getattr(first, key) for key in RESOLVED}
        own = replace(settings if settings.task else settings.for_task(first.task), **shared)
        runner = job.placed(Runner(job.model, job.data, None, own.for_features()))
        cells[name] = ChunkRun(job.part("attack", folder and folder.of_method(name)), runner)
    if len(cells) < len(every):
        raise InputError("Two budgets agree to six digits; leave one of them out.")
    judges, manifests = judges_of(job, first, transfer), {}
    # One input meets any fault before the folder is taken, and warms each method up. It cannot
    # stand for the rest if they have masks or targets of their own.
    alike = (targets := all_targets(first)) is None or len(targets) == 1
    if alike and (job.config.files or first.mask is None):
        for cell in cells.values():
            cell.runner.try_one()
    if job.group.leads:
        manifests = {name: manifest_of(cell.job, cell.runner) for name, cell in cells.items()}
    manifest = partial(whole_manifest, job, manifests, judges, transfer, budgets)
    if job.open(manifest):
        return Done(folder, job.data)
    done = {name: c.complete(partial(manifests.__getitem__, name)) for name, c in cells.items()}
    if not job.group.leads:
        return Done(folder, job.data)
    lines: list[Row] = []

    def rows() -> Iterator[Row]:
        for name, cell in cells.items():
            run, settings = done[name].run, cell.runner.settings
            lines.append(line_of(run, verdicts := rechecked(job, run, settings, judges)))
            own = {key: lines[-1][key] for key in ("method", "eps")[: min(len(budgets), 2)]}
            originals = save_originals(job, run)
            for place, row in enumerate(map(as_text, run.records)):
                image = f"methods/{name}/{row['image']}" * bool(folder and row["image"])
                row |= {"image": image, "original": originals.get(place, "")}
                yield own | row | {judge: AS_CELL[v[place]] for judge, v in verdicts.items()}

    summaries = [part.run.summary for part in done.values()]
    notes = dict.fromkeys(note for summary in summaries for note in summary["notes"])
    summary = {key: summaries[0][key] for key in ("count", "clean_accuracy")}
    summary |= carried(summaries[0], "clean_metrics")
    summary |= {"methods": lines, "notes": list(notes)}
    if not folder:
        tables = {"results.csv": list(rows()), "compare.csv": lines}
        parts = {f"methods/{name}": part.run for name, part in done.items()}
        whole = done[next(iter(done))].run.manifest | manifest()
        return Done(None, job.data, Run(whole, summary, tables=tables, parts=parts))
    folder.write_table("results.csv", rows())
    folder.write_table("compare.csv", lines)
    folder.finish(summary)
    return Done(folder, job.data)


def save_originals(job: Job, run: Run) -> dict[int, str]:
    """Their files, by their places."""
    if not (job.folder and job.has_pictures):
        return {}
    attacked = (place for place, record in enumerate(run.records) if record.attacked)
    data, files = job.data, {}
    for number, place in enumerate(islice(attacked, ORIGINALS_KEPT), 1):
        image, name = data.read([place]).inputs[0].float(), f"originals/{number}"
        files[place] = save_image(job.folder.path, name, image, data.bounds, True, data.levels)
    return files


def whole_manifest(
    job: Job, manifests: dict[str, Any], judges: Judges, transfer: Sequence[Any],
    budgets: list[float | None],
) -> dict[str, Any]:  # fmt: skip
    whole = next(iter(manifests.values())) | {
        "command": "compare",
        "methods": list(manifests),
        "method_settings": {name: manifest["settings"] for name, manifest in manifests.items()},
        "transfer": ", ".join(map(title_of, transfer)) or None,
        **({"budgets": budgets} if len(budgets) > 1 else {}),
    }
    if job.folder:
        identity = whole["identity"] = dict(whole["identity"])
        for place, judge in enumerate(list(judges.values())[1:], 2):
            identity["second model" if place == 2 else f"model {place}"] = identify(
                job, judge.network
            )
        for name, manifest in manifests.items():
            if function := manifest["identity"].get("attack function"):
                identity[f"attack function {name}"] = function
    return whole


def judges_of(job: Job, settings: AttackConfig, transfer: Sequence[Any]) -> Judges:
    """By their columns in results.csv: the attacked model, and those that transfer is tried on."""
    task, device = task_of(settings), job.input_device or torch.device("cpu")
    extras = checked_extras(settings.extras or {}, len(job.data))
    first = Feed(task.network(job.model, job.config.normalize, device), None, extras)
    judges, image = {"saved": first}, job.data.read(slice(1)).inputs.nan_to_num(0)
    for place, model in enumerate(transfer, 1):
        other = Feed(first.network.alongside(job.load(model)), None, extras)
        ours, theirs = (width_of(judge.network, image) for judge in (first, other))
        if task.classifies and ours != theirs:
            raise InputError(
                f"{title_of(model)} has {theirs} classes, not {ours}; both must have the same ones."
            )
        judges["transfer" if place == 1 else f"transfer_{place}"] = other
    return judges


def width_of(network: Network, images: Tensor) -> int:
    with network.borrowed(seed=0):
        return network(images.to(network.device)).shape[1]


def judged(
    judge: Feed, settings: AttackConfig, samples: Samples, examples: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Which examples fool the judge, and which of their inputs it gets right."""
    network, task = judge.network, task_of(settings)
    oracle = Oracle(network, examples.shape[1:], RECHECK_BATCH)
    oracle.cost, rows = Cost.zero(len(samples), network.device), torch.arange(len(samples))
    judge.load(samples.inputs, samples.start, None)
    with network.borrowed(settings.seed):
        request = task.prepared(oracle, request_for(samples, settings, count, network.device))
        clean, final = (
            oracle.draw(x.flatten(1).to(network.device), rows.to(network.device))
            for x in (samples.inputs, examples)
        )
        goal = task.goal(clean, replace(request, network=network))
        return goal.reached(final).cpu(), (goal.status(clean) == NOT_FOOLED).cpu()


def rechecked(job: Job, run: Run, settings: AttackConfig, judges: Judges) -> Verdicts:
    """Whether each example, as an image file, fools each judge.

    That is None for an input that was not attacked, or that the judge gets wrong anyway.
    """
    records, verdicts = list(run.records), Verdicts({name: [] for name in judges})
    (low, high), top = job.data.bounds, job.data.levels - 1
    for start in range(0, len(records), RECHECK_BATCH):
        rows = records[start : start + RECHECK_BATCH]
        samples = job.data.read(slice(start, start + len(rows)))
        saved = (clean := samples.inputs.nan_to_num(0).to(working_dtype(samples.inputs))).clone()
        for place, record in enumerate(rows):
            if record.image and job.has_pictures and settings.own_bounds:
                levels = ((run.images[record.image] - low) / (high - low) * top).round()
                saved[place] = levels * (high - low) / top + low
            elif record.image:
                saved[place] = run.images[record.image]
        classes = torch.tensor([record.label or 0 for record in rows])
        samples = Samples(clean, classes if task_of(settings).classifies else samples.labels, start)
        for name, judge in judges.items():
            # The floor on confidence is a demand on the attacked model alone.
            asked = settings if name == "saved" else replace(settings, confidence=None)
            fooled, right = judged(judge, asked, samples, saved, len(records))
            counts = torch.tensor([record.attacked for record in rows]) & (
                right | (name == "saved")
            )
            verdicts[name] += only(fooled.tolist(), counts.tolist())
    return verdicts


def line_of(run: Run, verdicts: Verdicts) -> Row:
    """A cell's line of compare.csv."""
    attacked, summary = [record for record in run.records if record.attacked], run.summary
    estimates = {
        "success_rate": intervals.of_share(summary["fooled"], len(attacked)),
        **{
            f"{judge}_rate": intervals.of_share(own.count(True), len(own) - own.count(None))
            for judge, own in verdicts.items()
        },
        "mean_l2": intervals.of_mean([record.l2 for record in attacked if record.l2 is not None]),
        "median_distance": intervals.of_median([record.distance for record in attacked]),
    }
    line = {key: run.settings[key] for key in ("method", "norm", "eps")}
    for key, interval in estimates.items():
        line |= zip((key, f"{key}_low", f"{key}_high"), interval, strict=True)
    line |= {f"attacked_{name}": value for name, value in summary.get("metrics", {}).items()}
    costs = "mean_steps", "mean_forwards", "mean_backwards", "seconds_per_image"
    return line | {key: summary[key] for key in costs}
