"""Small models whose right answers are known."""

import torch
from torch import nn

import yoao
from yoao.attacks import METHODS

ORDERS = {"l0": 0, "l1": 1, "l2": 2, "linf": torch.inf}
DUALS = {"l1": torch.inf, "l2": 2, "linf": 1}
METHODS_AND_NORMS = [(name, norm) for name, method in METHODS.items() for norm in method.norms]
WITH_EVALUATE = METHODS_AND_NORMS + [("evaluate", norm) for norm in ("linf", "l2", "l1")]
SPEC = f"{__file__}:network"

MINIMAL = [name for name, m in METHODS.items() if m.gradients and not any(m.norms.values())]
PATCHES = [name for name, method in METHODS.items() if method.needs_images or method.takes_pixels]
IMAGES_ONLY = [name for name, method in METHODS.items() if method.needs_images]
QUERIES = 40  # for the methods that have a cap, and no `steps`
AMPLE = {"linf": 0.1, "l2": 1.0, "l1": 4.0}  # well above any distance of the linear toy


def attack(method, norm, *arguments, **options):
    """With an ample budget if the method needs one, and without `steps` if it takes just one."""
    if method == "evaluate":
        options.pop("steps", None)
        options.setdefault("eps", AMPLE[norm] * options.get("bounds", (0, 1))[1])
        return yoao.evaluate(*arguments, norm=norm, **{"levels": "auto"} | options).result
    if METHODS[method].norms[norm]:
        options.setdefault("eps", AMPLE[norm] * options.get("bounds", (0, 1))[1])
    if METHODS[method].queries:
        options.setdefault("queries", QUERIES)
    if "steps" not in METHODS[method].options:
        options.pop("steps", None)
    if method == "square":
        options.setdefault("steps", 100)
    return yoao.attack(*arguments, method=method, norm=norm, **options)


def has_a_cap(method):
    return method != "evaluate" and bool(METHODS[method].queries)


def enough_for_votes(method):
    return {"queries": 400} if has_a_cap(method) else {}


def takes_gradients(method):
    return method == "evaluate" or METHODS[method].gradients > 0


def linear(classes=5, shape=(3, 8, 8), seed=0):
    torch.manual_seed(seed)
    layer = nn.Linear(torch.Size(shape).numel(), classes)
    # Centred on mid-grey, so that every class occurs.
    layer.bias.data = -0.5 * layer.weight.data.sum(1)
    return nn.Sequential(nn.Flatten(), layer).eval()


def in_numpy(model):
    """A linear model, out of torch's sight."""
    weight, bias = (values.detach().numpy() for values in model[-1].parameters())
    return lambda x: torch.from_numpy(x.flatten(1).numpy() @ weight.T + bias)


def network(seed=0, classes=5):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True),
        nn.Dropout(0.3), nn.Conv2d(8, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(),
        nn.Flatten(), nn.Linear(128, classes),
    )  # fmt: skip
    with torch.no_grad():
        for _ in range(40):  # gives the batch norms real statistics
            model(images(32, seed=99))
    return model.eval()


def images(count=11, shape=(3, 8, 8), seed=1, grid=False):
    """In [0.25, 0.75], so that small perturbations are never clipped."""
    pixels = torch.randint(64, 192, (count, *shape), generator=torch.Generator().manual_seed(seed))
    return pixels / 255 if grid else (pixels + 0.37) / 255


def classes(model, inputs):
    with torch.no_grad():
        return model(inputs).argmax(1)


def distances_to_classes(model, inputs, norm):
    """For a linear model: the exact distance to the boundary with each class."""
    weight = model[-1].weight.detach()
    logits = model(inputs).detach()
    top, labels = logits.max(1)
    slopes = (weight[labels, None] - weight).norm(p=DUALS[norm], dim=2)
    return ((top[:, None] - logits) / slopes).nan_to_num(torch.inf)


def exact_distance(model, inputs, norm):
    return distances_to_classes(model, inputs, norm).amin(1)


def size(delta, norm):
    return delta.flatten(1).norm(p=ORDERS[norm], dim=1)


class Recording(nn.Module):
    """Keeps every input that it is given, and counts the gradients that reach them."""

    def __init__(self, model):
        super().__init__()
        self.model, self.seen, self.backwards = model, [], 0

    def forward(self, inputs):
        self.seen += list(inputs.detach().clone())
        if inputs.requires_grad:
            inputs.register_hook(self.count)
        return self.model(inputs)

    def count(self, gradient):
        self.backwards += len(gradient)
