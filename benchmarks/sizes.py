"""Each method beside the fastest peer's, from one input to many, on models not used for tuning."""

import statistics
from functools import partial

import torch

import zoo
from comparisons import continuous
from entrants import Optimised, Ours, Peer, timed
from peers import TABLE_1

DEEPFOOLS = [f"{library} DeepFool" for library in ("adv-lib", "Foolbox", "torchattacks")]
RIVALS = {
    "once": DEEPFOOLS,
    "tight": ["adv-lib DDN-100", "adv-lib FMN-100"],
    "deepfool": DEEPFOOLS,
    "superdeepfool": ["adv-lib SuperDeepFool"],
    **{method: [f"torchattacks {name}"] for method, name in TABLE_1.items()},
    "pgd": ["torchattacks PGD", "adv-lib PGD", "Foolbox PGD"],
}
del RIVALS["pifgsmpp"]  # The peer's takes only colour images.
QUICK_BASELINES = "fgsm", "ffgsm", "bim", "pgd", "mifgsm", "apgd"
SLOW = "square", "sparsefool", "onepixel", "pixle"
# With 1,000 classes, the other DeepFools take a gradient for each.
LARGE = {"once": ["Foolbox DeepFool"], **{m: RIVALS[m][:1] for m in ("fgsm", "ffgsm", "pgd")}}


def beside_peers(build, counts, rivals, device):
    model, images, labels = zoo.correctly_classified(build, max(2 * max(counts), 4))
    model, images, labels = (
        model.to(device).requires_grad_(False),
        images.to(device),
        labels.to(device),
    )

    def milliseconds(work):
        """The median of up to 51 runs; no more start after two seconds."""
        times = [timed(work, device)[1]]
        while sum(times) < 2 and len(times) < 51:
            times.append(timed(work, device)[1])
        return 1000 * statistics.median(times)

    for entrant in Ours({"method": "fgsm"}), Peer("torchattacks FGSM"):  # warm-up
        entrant.run(model, images[:1], labels[:1], None)
    yield build.__name__, "N", "ms", "Fastest peer", "Its ms", "One pass, ms", "Ratio"
    for method, keys in rivals.items():
        for count in counts[:2] if method in SLOW else counts:
            task = model, images[:count], labels[:count], None
            ours = milliseconds(
                partial((Ours() if method == "once" else continuous(method)).run, *task)
            )
            # One at a time, as torchattacks' DeepFool goes, 10,000 would take minutes.
            able = [key for key in keys if count <= 100 or key != "torchattacks DeepFool"]
            theirs, key = min((milliseconds(partial(Peer(key).run, *task)), key) for key in able)
            with torch.no_grad():
                confirming = milliseconds(partial(model, images[:count]))
            times = (
                f"{value:.3g}" if value < 1000 else f"{value:.0f}" for value in (theirs, confirming)
            )
            yield (
                method,
                len(task[1]),
                f"{ours:.4g}",
                key.split()[0],
                *times,
                f"{theirs / ours:.2f}",
            )


def compiled(device):
    """A gradient pass under torch.compile, beside the one that yoao makes."""
    yield "Forward and backward", "Batch", "Eager, ms", "Compiled, ms", "Compiling, s"
    for build, count in (zoo.resnet20, 64), (zoo.resnet50, 4):
        model, images, _ = zoo.correctly_classified(build, count)
        model, images = model.to(device).requires_grad_(False), images.to(device)
        tuned, fast = Optimised(model, images), torch.compile(model, dynamic=True)

        def gradient(network, images=images):
            x = images.clone(memory_format=torch.channels_last).requires_grad_()
            return torch.autograd.grad(network(x).sum(), x)

        compiling = timed(partial(gradient, fast), device)[1]
        times = (
            min(timed(partial(gradient, n), device)[1] for _ in range(5)) for n in (tuned, fast)
        )
        yield build.__name__, len(images), *(f"{1000 * t:.0f}" for t in times), f"{compiling:.0f}"


BENCHMARKS = {
    "sizes/mlp": partial(beside_peers, zoo.mlp, (1, 100, 10_000), RIVALS),
    "sizes/small_cnn": partial(
        beside_peers, zoo.small_cnn, (100,), {m: RIVALS[m][:1] for m in QUICK_BASELINES}
    ),
    **{
        f"sizes/{build.__name__}": partial(beside_peers, build, counts, LARGE)
        for build, counts in ((zoo.resnet50, (1, 8)), (zoo.vgg16, (1,)), (zoo.vit, (1,)))
    },
    "compile": compiled,
}
