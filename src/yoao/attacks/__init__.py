"""The methods, by name. Each file that is listed here ends with the table of its own."""

from importlib import import_module

from yoao.attacks.method import Method

FILES = [
    "once",
    "tight",
    "anneal",
    "adam",
    "yoao",
    "deepfool",
    "superdeepfool",
    "sparsefool",
    "pgd",
    "margin_pgd",
    "pifgsmpp",
    "apgd",
    "square",
    "onepixel",
    "pixle",
    "transfer",
    "decision",
    "score",
    "hopskipjump",
]
METHODS: dict[str, Method] = {}
for file in FILES:
    METHODS |= import_module(f"{__name__}.{file}").METHODS
