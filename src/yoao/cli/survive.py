"""From the text of --survive to what the Python calls take."""

from typing import Any

from yoao.core.errors import InputError, brief
from yoao.models.load import run_file
from yoao.models.weights import expanded


def parse_survive(text: str | None) -> list[Any] | None:
    """A term FILE.py:FUNCTION names the user's own processing."""
    if text is None:
        return None
    return [own_function(term.strip()) if ".py:" in term else term for term in text.split(",")]


def own_function(spec: str) -> Any:
    file, _, name = spec.rpartition(":")
    if not (path := expanded(file)).is_file():
        raise InputError(f"There is no file {path}; check the path in --survive.")
    try:
        function = getattr(run_file(path), name, None)
    except (Exception, SystemExit) as error:
        raise InputError(f"{file} failed ({brief(error)}); fix that code.") from error
    if not callable(function):
        raise InputError(
            f"{file} has no function {name!r}; name one that takes a batch of images as a tensor, "
            "and returns them processed."
        )
    return function
