"""Examples that survive JPEG and a resize, beside PGD through kornia. See docs/benchmarks.md."""

import io
import random
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import yoao
import zoo
from entrants import timed

EPS, QUALITIES, FACTORS = 2 / 255, (50, 95), (0.7, 1.15)
SURVIVE = "jpeg:50-95,resize:0.7-1.15"
MODELS = {"resnet18": "resnet18.tv_in1k", "convnext": "convnext_atto.d2_in1k"}
PHOTOS = slice(100, 200)  # The defaults were tuned on the other half.


def recompressed(picture, draw, resample):
    """A pipeline that owes nothing to yoao's."""
    factor = draw.uniform(*FACTORS)
    picture = picture.resize([round(factor * side) for side in picture.size], resample)
    picture.save(file := io.BytesIO(), "JPEG", quality=draw.randint(*QUALITIES))
    return Image.open(file)


@torch.no_grad()
def still_fool(model, examples, labels, resample, draws=4):
    draw, fooled = random.Random(0), []
    pictures = [to_pil_image((255 * image).round().byte().cpu()) for image in examples]
    for _ in range(draws):
        seen = [recompressed(p, draw, resample).resize(p.size, resample) for p in pictures]
        batch = torch.stack([pil_to_tensor(picture) / 255 for picture in seen]).to(labels.device)
        fooled.append(torch.cat([model(part).argmax(1) for part in batch.split(8)]) != labels)
    return torch.stack(fooled).float().mean().item()


def kornia_pgd(model, images, labels, steps):
    """Steps of ε/4, each through one draw of a resize and kornia's differentiable JPEG."""
    from kornia.enhance import jpeg_codec_differentiable

    draw, found = random.Random(0), []
    for x, y in zip(images.split(8), labels.split(8), strict=True):
        u = x.clone()
        for _ in range(steps):
            side = round(draw.uniform(*FACTORS) * x.shape[2])
            quality = x.new_tensor([draw.uniform(*QUALITIES) for _ in x])
            seen = F.interpolate(u.requires_grad_(), side, mode="bilinear", antialias=True)
            seen = jpeg_codec_differentiable(seen, quality)
            seen = F.interpolate(seen, x.shape[2:], mode="bilinear", antialias=True)
            (gradient,) = torch.autograd.grad(F.cross_entropy(model(seen), y), u)
            u = (u.detach() + EPS / 4 * gradient.sign()).clamp(x - EPS, x + EPS).clamp(0, 1)
        found.append(u)
    return torch.cat(found)


def beside_kornia(name, device, count=50, peer_steps=(10, 20)):
    model = zoo.imagenet_model(MODELS[name]).requires_grad_(False).to(device)
    images, labels = (part.to(device) for part in zoo.imagenet(PHOTOS))
    right = torch.cat([model(part).argmax(1) for part in images.split(8)]) == labels
    images, labels = images[right][:count], labels[right][:count]

    def rates(examples):
        assert (examples - images).abs().max() <= EPS * 1.0001
        filters = Image.Resampling.BILINEAR, Image.Resampling.HAMMING  # yoao never draws the second
        return [f"{still_fool(model, examples, labels, resample):.1%}" for resample in filters]

    yield f"{len(images)} photos", "Bilinear", "Hamming", "Reported", "Gradients", "Most", "Seconds"
    attack = partial(yoao.attack, model, images, labels, norm="linf", eps=EPS, survive=SURVIVE)
    result, seconds = timed(attack, device)
    reported, spent = result.survival.nan_to_num().mean(), result.backwards.float()
    costs = f"{spent.mean():.1f}", int(spent.max()), f"{seconds:.1f}"
    yield "`survive`", *rates(result.adversarial), f"{reported:.1%}", *costs
    for steps in peer_steps:
        examples, seconds = timed(partial(kornia_pgd, model, images, labels, steps), device)
        yield f"PGD-{steps} through kornia", *rates(examples), "", steps, steps, f"{seconds:.1f}"


def full_size(name, device, count=30, draws=4):
    """The command's files, recompressed, and then put through timm's own transform."""
    import timm

    from yoao.cli.app import app

    network = timm.create_model(MODELS[name], pretrained=True).eval().to(device)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))

    @torch.no_grad()
    def classes(pictures):
        return network(
            torch.stack([transform(p.convert("RGB")) for p in pictures]).to(device)
        ).argmax(1)

    with tempfile.TemporaryDirectory() as home:
        (photos := Path(home) / "photos").mkdir()
        for file in sorted((zoo.data_root() / "imagenet").glob("*/*.JPEG"))[PHOTOS][:count]:
            shutil.copy(file, photos)
        out = Path(home) / "run"
        app(
            ["attack", "--model", f"timm:{MODELS[name]}", "--data", str(photos), "--out", str(out),
             "--full-size", "--norm", "linf", "--eps", "2/255", "--survive", SURVIVE,
             "--device", str(device)],
            standalone_mode=False,
        )  # fmt: skip
        draw, fooled = random.Random(0), 0
        for file in sorted(photos.iterdir()):
            if (saved := out / "images" / f"{file.stem}.png").exists():  # A failure counts as 0.
                seen = [
                    recompressed(Image.open(saved), draw, Image.Resampling.BICUBIC)
                    for _ in range(draws)
                ]
                fooled += int((classes(seen) != classes([Image.open(file)])).sum())
        result = yoao.load_run(out)
        reported = result.survival.where(result.success, 0).mean()
    yield f"{count} photos", "Saved", "Still fool it", "Reported"
    yield name, int(result.success.sum()), f"{fooled / count / draws:.1%}", f"{reported:.1%}"


BENCHMARKS = {
    **{f"survival/{name}": partial(beside_kornia, name) for name in MODELS},
    **{f"survival/full-size-{name}": partial(full_size, name) for name in MODELS},
}
