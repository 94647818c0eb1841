"""From a SPEC to a model."""

import importlib.util
import sys
from pathlib import Path

from torch import nn

from yoao.core.classifier import Model
from yoao.errors import InputError, brief
from yoao.models.pretrained import Preprocessing, Pretrained


def load_model(spec: str) -> Model:
    """The model that `spec` names: "timm:NAME" or "FILE.py:FUNCTION".

    A timm model takes pixels in [0, 1], and carries its preprocessing and class names.
    A FUNCTION is called without arguments, and returns a module or a function.
    """
    if spec.startswith("timm:"):
        return from_timm(spec.removeprefix("timm:"))
    file, _, function = spec.rpartition(":")
    if file.endswith(".py") and function:
        return from_file(Path(file).expanduser(), function)
    raise InputError(
        f"{spec!r} names no model; write timm:NAME, such as timm:resnet18.tv_in1k, "
        "or FILE.py:FUNCTION."
    )


def from_timm(name: str) -> Pretrained:
    import timm
    from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config

    tagged = "." in name
    if ":" not in name and name not in timm.list_models(pretrained=tagged, include_tags=tagged):
        raise InputError(
            f"timm has no model {name!r}; timm.list_models(pretrained=True) lists the names."
        )
    try:
        reach_hub(name)
        network = timm.create_model(name, pretrained=True)
    except Exception as error:
        raise InputError(
            f"The weights of timm:{name} could not be fetched ({brief(error)}); "
            "check the name and the connection to huggingface.co."
        ) from error
    if not network.num_classes:
        raise InputError(f"timm:{name} gives features, not classes; choose a classifier.")
    config = resolve_data_config(model=network)
    _, height, width = config["input_size"]
    preprocessing = Preprocessing(
        config["input_size"],
        create_transform(**config, normalize=False),
        f"{config['interpolation']} resize and {config['crop_mode']} crop "
        f"({config['crop_pct']:.1%}) to {height} x {width}",
    )
    names, ids = network.pretrained_cfg.get("label_names"), None
    if not names and (subset := infer_imagenet_subset(network)):
        info = ImageNetInfo(subset)
        ids = info.label_names()
        names = [info.label_name_to_description(wordnet_id).split(",")[0] for wordnet_id in ids]
    return Pretrained(network, (config["mean"], config["std"]), preprocessing, names, ids)


def reach_hub(name: str) -> None:
    """Fails at once without a connection, where a download would retry for a minute."""
    import huggingface_hub as hub
    import timm

    config = None if ":" in name else timm.models.get_pretrained_cfg(name)
    if config and config.hf_hub_id:
        files = config.hf_hub_filename, "model.safetensors", "pytorch_model.bin"
        if not any(file and hub.try_to_load_from_cache(config.hf_hub_id, file) for file in files):
            hub.file_exists(config.hf_hub_id, "model.safetensors")


def from_file(path: Path, function: str) -> Model:
    if not path.is_file():
        raise InputError(f"There is no file {path}; check the path before the colon.")
    found = importlib.util.spec_from_file_location(f"yoao_user_{path.stem}", path)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    # As when the file is run as a script, it can import its neighbours.
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        found.loader.exec_module(module)
        build = getattr(module, function, None)
        model = build() if callable(build) and not isinstance(build, nn.Module) else build
    except Exception as error:
        raise InputError(f"{path}:{function} failed ({brief(error)}); fix that file.") from error
    finally:
        sys.path.remove(folder)
    if not callable(model):
        raise InputError(
            f"{path} has no function {function!r} that returns a model; "
            "name one that takes no arguments and returns a torch.nn.Module."
        )
    return model
