"""What the loaders of published models share."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from yoao.core.errors import InputError, brief


@contextmanager
def fetching(spec: str, host: str | None) -> Iterator[None]:
    """Around another library's loader. `host` is None where nothing is downloaded."""
    try:
        yield
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        # Our own errors are either clear already, or faults that must not pass for bad input.
        if frame.f_globals.get("__name__", "").startswith("yoao."):
            raise
        if host is None:
            raise InputError(
                f"{spec} cannot be loaded ({brief(error)}); check its files and any weights."
            ) from error
        raise InputError(
            f"The weights of {spec} could not be fetched ({brief(error)}); "
            f"check the name and the connection to {host}."
        ) from error


def reach_hub(repository: str, *files: str | None) -> None:
    """Fails at once without a connection, where a download would retry for a minute."""
    import huggingface_hub as hub

    files = (*files, "model.safetensors", "pytorch_model.bin")
    if not any(file and hub.try_to_load_from_cache(repository, file) for file in files):
        hub.file_exists(repository, "model.safetensors")


def imagenet_ids(names: Sequence[str]) -> list[str] | None:
    """WordNet ids, if these are ImageNet's classes, with or without a background in front."""
    from timm.data import ImageNetInfo

    if len(names) not in (1000, 1001) or (names[-1000], names[-999]) != ("tench", "goldfish"):
        return None
    return [*names[:-1000], *ImageNetInfo("imagenet-1k").label_names()]
