"""A model's source: the user's own code and values that the model can reach.

It is read from the live objects, so it holds in a notebook and for patched methods, and does not
change with a comment, a file's place or other code in the same file. Installed packages are not
entered: their layers count by their weights and answers.
"""

import hashlib
import site
import sys
import sysconfig
from argparse import Namespace
from collections import ChainMap, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, partial
from inspect import isfunction
from numbers import Number
from pathlib import Path
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, fx, nn

from yoao.store.tensors import raw

T = TypeVar("T")
DEVICES = "cpu", "cuda", "mps", "xpu"
HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
BOOKKEEPING = {*vars(nn.Module())} - {*HOOKS, "_modules"}


@dataclass
class Source:
    parts: dict[str, bytes] = field(default_factory=dict)  # a digest for each way from the model
    modules: list[nn.Module] = field(default_factory=list)

    def digest(self) -> str:
        return hashlib.sha256(b"".join(self.parts.values())).hexdigest()


def source_around(model: object, passes: Callable[[], T]) -> tuple[Source, T]:
    """Leaves out what changes during `passes`: a counter or a kept activation is no source."""
    before, result, after = source_of(model), passes(), source_of(model)
    steady = {way: part for way, part in after.parts.items() if before.parts.get(way) == part}
    return Source(steady, after.modules), result


def source_of(model: object) -> Source:
    source, seen = Source(), dict[int, object]()  # It keeps them alive, so that no id recurs.
    queue = deque([("model", model, False)])
    while queue:
        way, thing, held_by_user = queue.popleft()
        if (value := plain(thing, held_by_user)) is not None:
            if held_by_user:
                source.parts[way] = hashlib.sha256(value).digest()
        elif id(thing) not in seen:
            seen[id(thing)] = thing
            if isinstance(thing, nn.Module):
                source.modules.append(thing)
            for step, (name, inner, own) in enumerate(reachable(thing, held_by_user)):
                queue.append((f"{way}/{step if name is None else name}", inner, own))
    return source


def plain(thing: Any, wanted: bool) -> bytes | None:
    """The content of something that leads nowhere else, if that is `wanted`."""
    if isinstance(thing, str):  # Paths and devices change when a run moves.
        return b"" if not thing.isidentifier() or thing in DEVICES else ascii(thing).encode()
    if thing is None or isinstance(thing, Number | bytes | Enum | np.generic | torch.dtype):
        return repr(thing).encode()
    if isinstance(thing, Tensor):
        return hashlib.sha256(raw(thing)).digest() if wanted else b""
    if isinstance(thing, np.ndarray):
        return thing.tobytes() if wanted and not thing.dtype.hasobject else b""
    if isinstance(thing, BuiltinFunctionType) or (isfunction(thing) and not is_users(thing)):
        # A decorator, such as torch.no_grad(), hides the user's function.
        return None if hasattr(thing, "__wrapped__") else thing.__name__.encode()
    if isinstance(thing, CodeType):
        return instructions(thing)
    if isinstance(thing, set | frozenset):  # Their order differs between processes.
        return repr(sorted(plain(item, wanted) or b"" for item in thing)).encode()
    if isinstance(thing, list | tuple) and all(isinstance(i, Number | str) for i in thing):
        return repr([plain(item, wanted) for item in thing]).encode()
    return None


def instructions(code: CodeType) -> bytes:
    constants = [plain(constant, True) or b"" for constant in code.co_consts]
    return repr((code.co_code, code.co_names, constants)).encode()


Step = tuple[object, Any, bool]  # a name, what it leads to, and whether the user's code holds that


def reachable(thing: Any, own: bool) -> Iterator[Step]:
    if isinstance(thing, dict):
        for key, value in thing.items():
            yield (key if isinstance(key, str) else None), value, own
    elif isinstance(thing, list | tuple):
        yield from ((None, item, own) for item in thing)
    elif isinstance(thing, MethodType):
        yield from (("function", thing.__func__, False), ("self", thing.__self__, False))
    elif isinstance(thing, partial):
        yield "partial", (thing.func, thing.args, thing.keywords), own or is_users(thing.func)
    elif isinstance(thing, staticmethod | classmethod | property):
        yield "function", thing.fget if isinstance(thing, property) else thing.__func__, False
    elif isinstance(thing, FunctionType):
        yield from of_function(thing)
    elif isinstance(thing, type):
        yield from of_class(thing)
    elif isinstance(thing, nn.Module | Namespace | SimpleNamespace) or is_users(type(thing)):
        yield from of_object(thing, own)


def of_function(function: FunctionType) -> Iterator[Step]:
    if not is_users(function):
        yield "wrapped", getattr(function, "__wrapped__", None), False
        return
    yield "code", function.__code__, True
    yield "defaults", (function.__defaults__, function.__kwdefaults__), True
    names = list(dict.fromkeys(names_in(function.__code__)))
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    visible = ChainMap(function.__globals__, sys.modules)  # It may import as it runs.
    used = {name: visible[name] for name in names if name in visible}
    for name, cell in cells:
        with suppress(ValueError):  # not yet assigned
            used[name] = cell.cell_contents
    yield from of_names(used, names, set())


def of_names(used: Mapping[str, Any], names: list[str], entered: set[str]) -> Iterator[Step]:
    """Of a Python module, only what the function names."""
    for name, value in used.items():
        if not isinstance(value, ModuleType):
            yield name, value, True
        elif is_users(value) and value.__name__ not in entered:
            entered.add(value.__name__)
            inner = {key: vars(value)[key] for key in names if key in vars(value)}
            for key, found, own in of_names(inner, names, entered):
                yield f"{name}.{key}", found, own


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def of_class(kind: type) -> Iterator[Step]:
    """A library's class is searched too, for methods that the user has replaced."""
    own = is_users(kind)
    for name, value in vars(kind).items():
        # What the constructor did shows in the object.
        if name != "__init__" and (callable(value) or (own and not name.startswith("__"))):
            yield name, value, own
    yield from ((None, base, False) for base in kind.__bases__)


def of_object(thing: Any, held_by_user: bool) -> Iterator[Step]:
    layer = isinstance(thing, nn.Module)
    own = is_users(type(thing)) or (held_by_user and not layer)
    yield "class", type(thing), False
    if isinstance(thing, fx.GraphModule):  # such as an exported program
        for node in thing.graph.nodes:
            yield None, (str(node.target).replace(".", "_"), node.args), True
    for name, value in getattr(thing, "__dict__", {}).items():
        if not (layer and name in BOOKKEEPING):
            yield name, value, own and name != "_modules"


def is_users(thing: Any) -> bool:
    """Whether a function, class or Python module comes from outside the installed packages."""
    if isinstance(thing, FunctionType):
        file = thing.__code__.co_filename
        if file.startswith("<"):  # typed at a prompt, or generated
            file = thing.__globals__.get("__file__", file)
        return not file.startswith(("<frozen", "<eval_with_key")) and not is_installed(file)
    module = sys.modules.get(thing.__module__) if isinstance(thing, type) else thing
    if not isinstance(module, ModuleType):
        return isinstance(thing, type)
    found = vars(module).get("__file__")
    if found:
        return not is_installed(found)
    # A prompt has no file, and a class that `exec` defines claims to be built in.
    defined = isinstance(thing, type) and any(map(isfunction, vars(thing).values()))
    return module.__name__ == "__main__" or (defined and module.__name__ == "builtins")


@cache
def is_installed(file: str) -> bool:
    return any(map(Path(file).resolve().is_relative_to, libraries()))


@cache
def libraries() -> list[Path]:
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    beside_torch, yoao = Path(torch.__file__).parents[1], Path(__file__).parents[1]
    return [folder.resolve() for folder in (*map(Path, folders), beside_torch, yoao)]
