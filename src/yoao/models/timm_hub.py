"""timm's classifiers, with their preprocessing and class names."""

from typing import Any

from yoao.core.errors import InputError
from yoao.core.other_tasks import FEATURES
from yoao.core.preprocessing import Preprocessing
from yoao.models.hubs import fetching, reach_hub
from yoao.models.pretrained import Pretrained
from yoao.models.weights import Weights


def from_timm(name: str, checkpoint: Weights | None) -> Pretrained:
    import timm
    from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config

    tagged = "." in name
    if ":" not in name and name not in timm.list_models(pretrained=tagged, include_tags=tagged):
        raise InputError(
            f"timm has no model {name!r}; timm.list_models(pretrained=True) lists the names."
        )
    network: Any
    local = name.startswith("local-dir:") or (checkpoint and ":" not in name)
    with fetching(f"timm:{name}", None if local else "huggingface.co"):
        if checkpoint:
            network = checkpoint.fitted(lambda count: timm.create_model(name, num_classes=count))
        else:
            source = None if ":" in name else timm.models.get_pretrained_cfg(name)
            if source and not source.num_classes:
                raise InputError(f"timm:{name} {FEATURES}.")
            if source and source.hf_hub_id:
                reach_hub(source.hf_hub_id, source.hf_hub_filename)
            network = timm.create_model(name, pretrained=True)
    if not network.num_classes:
        raise InputError(f"timm:{name} {FEATURES}.")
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
    names = names if names and len(names) == network.num_classes else None
    return Pretrained(network, (config["mean"], config["std"]), preprocessing, names, ids)
