"""The rival libraries, each as a function (model, images, labels) -> adversarial images."""

import math
import subprocess
import sys
import types
from functools import partial
from importlib.util import find_spec

import torch
from torch import nn

# Our names for the baselines, and torchattacks'. The defaults agree.
TABLE_1 = {
    "fgsm": "FGSM", "ffgsm": "FFGSM", "bim": "BIM", "pgd": "PGD", "mifgsm": "MIFGSM",
    "pifgsmpp": "PIFGSMPP", "apgd": "APGD", "square": "Square", "sparsefool": "SparseFool",
    "onepixel": "OnePixel", "pixle": "Pixle",
}  # fmt: skip


def install():
    """Install the missing peers. Some of them pin old versions of packages they do not need."""
    for module, arguments in {
        "foolbox": ["foolbox>=3.3.4"],
        "pyautoattack": ["pyautoattack>=0.2"],
        "art": ["adversarial-robustness-toolbox>=1.20"],
        "cospgd": ["--no-deps", "cospgd>=0.1.3"],
        "torchattack": ["--no-deps", "torchattack>=1.7"],
        "kornia": ["kornia>=0.7.2"],
        "torchattacks": ["--no-deps", "torchattacks>=3.5.1"],
        "adv_lib": ["--no-deps", "adv-lib>=0.2.8"],
    }.items():
        if not find_spec(module):
            subprocess.run([sys.executable, "-m", "pip", "install", "-q", *arguments], check=True)


def adv_lib(name, **options):
    def run(model, images, labels):
        # adv-lib imports this plotting client, which none of its attacks needs.
        sys.modules.setdefault("visdom", types.SimpleNamespace(Visdom=object))
        from adv_lib import attacks

        return getattr(attacks, name)(model, images, labels, **options)

    return run


def foolbox(name, budget=(), **options):
    def run(model, images, labels):
        import foolbox

        wrapped = foolbox.PyTorchModel(model, bounds=(0, 1), device=images.device)
        return getattr(foolbox.attacks, name)(**options).run(
            wrapped, images, labels, **dict(budget)
        )

    return run


def torchattacks(name, **options):
    def run(model, images, labels):
        import torchattacks

        return getattr(torchattacks, name)(model, **options)(images, labels)

    return run


def autoattack_apgd(**options):
    def run(model, images, labels):
        from pyautoattack.autopgd_base import APGDAttack

        return APGDAttack(model, device=images.device, **options).perturb(images, labels)

    return run


def autoattack(model, images, labels, norm, eps, version="standard", **options):
    from pyautoattack import AutoAttack

    attack = AutoAttack(
        model, norm=norm.capitalize(), eps=eps, seed=0, version=version, device=images.device,
        **options,
    )  # fmt: skip
    if version == "custom":
        attack.apgd.n_restarts, attack.apgd_targeted.n_target_classes = 1, 3
    return attack.run_standard_evaluation(images, labels, batch_size=250)[0]


autoattack_randomised = partial(autoattack, version="rand")
autoattack_apgd_pair = partial(autoattack, version="custom", attacks=["apgd-ce", "apgd-t"])


PEERS = {
    **{f"torchattacks {name}": torchattacks(name) for name in TABLE_1.values()},
    "adv-lib PGD": adv_lib("pgd_linf", ε=8 / 255, steps=10, absolute_step_size=2 / 255),
    "Foolbox PGD": foolbox("LinfPGD", {"epsilon": 8 / 255}, abs_stepsize=2 / 255, steps=10),
    "adv-lib DeepFool": adv_lib("df"),
    "Foolbox DeepFool": foolbox("L2DeepFoolAttack"),
    "torchattacks DeepFool": torchattacks("DeepFool"),
    "adv-lib SuperDeepFool": adv_lib("sdf"),
    "adv-lib DDN-10": adv_lib("ddn", steps=10, levels=None),
    "adv-lib DDN-30": adv_lib("ddn", steps=30, levels=None),
    "adv-lib DDN-100": adv_lib("ddn", steps=100, levels=None),
    "adv-lib DDN-100, rounded": adv_lib("ddn", steps=100, levels=256),
    "adv-lib DDN-100, targeted": adv_lib("ddn", steps=100, levels=None, targeted=True),
    "adv-lib DDN-1000": adv_lib("ddn", steps=1000, levels=None),
    "adv-lib FMN-10": adv_lib("fmn", norm=2, steps=10),
    "adv-lib FMN-30": adv_lib("fmn", norm=2, steps=30),
    "adv-lib FMN-100": adv_lib("fmn", norm=2, steps=100),
    "adv-lib FMN-100, Linf": adv_lib("fmn", norm=math.inf, steps=100, α_init=10),
    "adv-lib FMN-500, L1": adv_lib("fmn", norm=1, steps=500),
    "adv-lib PDPGD-500, L1": adv_lib("pdpgd", norm=1, num_steps=500),
    "adv-lib sigma-zero-1000": adv_lib("sigma_zero", num_steps=1000),
}


class Counted(nn.Module):
    """Counts a peer's passes, and hands it gradients in the usual memory order.

    adv-lib updates flattened views in place, which channels-last gradients would turn into copies.
    """

    def __init__(self, model):
        super().__init__()
        self.model, self.forwards, self.backwards = model, 0, 0
        self.eval()

    def forward(self, images):
        self.forwards += len(images)
        if images.requires_grad and torch.is_grad_enabled():
            images = images.view_as(images)
            images.register_hook(self.count_gradient)
        return self.model(images)

    def count_gradient(self, gradient):
        self.backwards += len(gradient)
        return gradient.contiguous()


if __name__ == "__main__":
    install()
