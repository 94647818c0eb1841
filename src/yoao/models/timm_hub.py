"""timm's classifiers and encoders, with their preprocessing and class names."""

from contextlib import suppress
from typing import Any

from yoao.core.errors import InputError
from yoao.core.preprocessing import Preprocessing
from yoao.models.hubs import fetching, reach_hub
from yoao.models.pretrained import Pretrained
from yoao.models.purpose import AS_TRAINED, Purpose
from yoao.models.weights import Checkpoint, Weights


def from_timm(name: str, checkpoint: Weights | None, purpose: Purpose = AS_TRAINED) -> Pretrained:
    import timm
    from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config

    purpose.refuse_classes(f"timm:{name}")
    tagged = "." in name
    if ":" not in name and name not in timm.list_models(pretrained=tagged, include_tags=tagged):
        raise InputError(
            f"timm has no model {name!r}; timm.list_models(pretrained=True) lists the names."
        )
    network: Any = None
    local = name.startswith("local-dir:") or (checkpoint and ":" not in name)
    with fetching(f"timm:{name}", None if local else "huggingface.co"):
        if isinstance(checkpoint, Checkpoint) and purpose.encodes:
            with suppress(InputError):  # The file may have a head, which has to be built to fit.
                checkpoint.load_into(headless := timm.create_model(name, num_classes=0))
                network = headless
        if checkpoint and network is None:
            network = checkpoint.fitted(lambda count: timm.create_model(name, num_classes=count))
        elif network is None:
            source = None if ":" in name else timm.models.get_pretrained_cfg(name)
            if source and not source.num_classes:
                purpose.check_backbone(f"timm:{name}")
            if source and source.hf_hub_id:
                reach_hub(source.hf_hub_id, source.hf_hub_filename)
            network = timm.create_model(name, pretrained=True)
    if not network.num_classes:
        purpose.check_backbone(f"timm:{name}")
    elif purpose.encodes:
        network.reset_classifier(0)
    config = resolve_data_config(model=network)
    _, height, width = config["input_size"]
    preprocessing = Preprocessing(
        config["input_size"],
        create_transform(**config, normalize=False),
        f"{config['interpolation']} resize and {config['crop_mode']} crop "
        f"({config['crop_pct']:.1%}) to {height} x {width}",
    )
    if not network.num_classes:
        encoder = Pretrained(network, (config["mean"], config["std"]), preprocessing)
        encoder.task = "embedding"
        return encoder
    names, ids = network.pretrained_cfg.get("label_names"), None
    if not names and (subset := infer_imagenet_subset(network)):
        info = ImageNetInfo(subset)
        ids = info.label_names()
        names = [info.label_name_to_description(wordnet_id).split(",")[0] for wordnet_id in ids]
    names = names if names and len(names) == network.num_classes else None
    return Pretrained(network, (config["mean"], config["std"]), preprocessing, names, ids)
