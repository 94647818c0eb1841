"""`yoao.detect`, on a detector whose right answers are known."""

import copy
import math

import pytest
import torch

import toys
import yoao
from detectors import CORNERS, Quarters, scene, seen

MODEL = Quarters()
IMAGE = scene({0: 0, 1: 1, 3: 0})  # 8 x 12, so a quarter has 24 pixels
CLEAN = {(0, 0), (1, 1), (3, 0)}
SECOND, THIRD = (6, 0, 12, 4), (0, 4, 6, 8)  # two of the quarters


@pytest.mark.parametrize("way", [{}, {"method": "tight"}, {"eps": 0.2}])
@pytest.mark.parametrize(
    ("aim", "expected"),
    [
        ({"goal": "vanish"}, set()),
        ({"goal": "untargeted"}, set()),
        ({"goal": "vanish", "classes": "red"}, {(1, 1)}),
        ({"goal": "vanish", "classes": [1]}, {(0, 0), (3, 0)}),
        ({"goal": "vanish", "box": SECOND}, {(0, 0), (3, 0)}),
        ({"goal": "vanish", "box": "top"}, {(0, 0), (1, 1)}),
        ({"goal": "untargeted", "box": "top", "classes": "green"}, {(0, 0), (3, 0)}),
        ({"goal": "mislabel", "targets": "blue"}, {(0, 2), (1, 2), (3, 2)}),
        ({"goal": "mislabel", "targets": "green"}, {(0, 1), (1, 1), (3, 1)}),
        ({"goal": "mislabel", "targets": 0, "box": SECOND}, {(0, 0), (1, 0), (3, 0)}),
        ({"goal": "fabricate", "classes": "blue"}, CLEAN | {(2, 2)}),
        ({"goal": "fabricate", "classes": "red", "box": THIRD}, CLEAN | {(2, 0)}),
    ],
)
def test_each_goal_changes_what_it_names_and_nothing_else(way, aim, expected):
    done = yoao.detect(MODEL, [IMAGE], **aim, **way)
    assert done.status == ["fooled"]
    saved = (done.adversarial[0] * 255).round() / 255
    found = seen(MODEL, saved)
    assert torch.equal(saved, done.adversarial[0]) and found & CLEAN == expected & CLEAN
    # A step along signs moves even the pixels that hardly matter.
    assert found == expected or ("eps" in way and found > expected)
    torch.testing.assert_close(done.after[0]["scores"], MODEL([saved])[0]["scores"].detach())
    assert (done.clean_detections, done.detections, done.objects_left) == (3, len(found), 0)


@pytest.mark.parametrize(("method", "slack"), [("once", 1.16), ("tight", 1.01)])
def test_the_distance_is_the_closed_forms(method, slack):
    done = yoao.detect(MODEL, [IMAGE], goal="vanish", box=SECOND, method=method, levels=None)
    exact = (148 / 255 - 0.5) * math.sqrt(24)
    assert exact <= done.distance[0] <= slack * exact
    assert method == "tight" or done.backwards[0] == 1


@pytest.mark.filterwarnings("ignore::yoao.AttackWarning")
@pytest.mark.parametrize(("method", "norm"), toys.METHODS_AND_NORMS)
def test_every_method_tells_the_truth(method, norm):
    image = scene({1: 1}, 16, 16).clamp(max=130 / 255)
    options = {"steps": 20} if "steps" in toys.METHODS[method].options else {}
    if toys.METHODS[method].norms[norm]:
        options["eps"] = toys.AMPLE[norm]
    if toys.has_a_cap(method):
        options["queries"] = toys.QUERIES
    done = yoao.detect(MODEL, [image], method=method, norm=norm, **options)
    assert done.success[0] == ((1, 1) not in seen(MODEL, done.adversarial[0]))
    assert done.success[0] or method not in ("once", "tight", "anneal", "pgd", "apgd", "fgsm")


def test_a_budget_that_is_too_small_is_no_success():
    done = yoao.detect(MODEL, [IMAGE], goal="vanish", eps=20 / 255)
    assert done.status == ["not_fooled"] and done.distance[0] == math.inf
    assert seen(MODEL, done.adversarial[0]) == {(1, 1), (3, 0)} and done.objects_left == 2


def test_the_final_output_decides_and_not_the_candidates():
    def stubborn(images):
        always = MODEL([IMAGE])[0]
        return [
            one | {key: always[key] for key in ("boxes", "labels", "scores")}
            for one in MODEL(images)
        ]

    assert yoao.detect(stubborn, [IMAGE], goal="vanish", steps=2).status == ["not_fooled"]


def test_a_box_that_only_slides_has_not_vanished():
    def sliding(images):
        shifts = [
            torch.tensor([60, 0, 60, 0]) * (IMAGE - x).abs().max().clamp(max=0.05) for x in images
        ]
        scores = [0.9 + 0.01 * x.mean()[None] for x in images]
        return [
            {"boxes": torch.tensor([[0, 0, 6, 4]]) + shift, "labels": [0], "scores": score}
            for shift, score in zip(shifts, scores, strict=True)
        ]

    outcome = [
        yoao.detect(sliding, [IMAGE], goal=goal, box="top", eps=0.1).status
        for goal in ("vanish", "untargeted")
    ]
    assert outcome == [["not_fooled"], ["fooled"]]


def test_the_threshold_is_the_callers():
    done = yoao.detect(MODEL, [IMAGE], goal="vanish", threshold=0.9)
    assert not seen(MODEL, done.adversarial[0], 0.9) and seen(MODEL, done.adversarial[0]) == CLEAN


def test_images_differ_in_size_and_may_be_empty_or_broken():
    images = [scene({2: 1}, 6, 6), scene({}, 10, 4), IMAGE * math.nan, IMAGE]
    with pytest.warns(yoao.AttackWarning, match="1 of 4 inputs could not be read"):
        done = yoao.detect(MODEL, images, goal="vanish")
    assert done.status == ["fooled", "no_objects", "invalid", "fooled"]
    assert [x.shape for x in done.adversarial] == [x.shape for x in images]
    assert torch.equal(done.adversarial[1], images[1])
    assert (done.map_clean, done.objects) == (pytest.approx(1), 4)
    empty = yoao.detect(MODEL, images[1:2], goal="fabricate")
    assert empty.status == ["fooled"] and empty.map_clean is None


@pytest.mark.parametrize("way", [{}, {"eps": 0.2}])
@pytest.mark.parametrize("kind", ["one", "each", "objects"])
def test_masked_pixels_stay(kind, way):
    mask = torch.zeros(8, 12, dtype=torch.bool)
    mask[:4, 6:] = True
    if kind != "objects":
        mask[0] = False
    given = {"one": mask, "each": [mask], "objects": "objects"}[kind]
    done = yoao.detect(MODEL, [IMAGE], goal="vanish", classes="green", mask=given, **way)
    assert done.success.all() and not ((done.adversarial[0] - IMAGE) * ~mask).any()


def test_the_precision_is_the_closed_forms_with_a_crowd():
    boxes = CORNERS * torch.tensor([12, 8, 12, 8])
    # Red: one of two is found, and the other detection is in a crowd. Green: found.
    truth = {"boxes": boxes[[0, 2, 3, 1]], "labels": [0, 0, 0, 1], "iscrowd": [0, 0, 1, 0]}
    done = yoao.detect(
        MODEL, [(IMAGE, truth)], goal="vanish", classes="green", eps=0.3, early_stop=False
    )
    assert done.map_clean == pytest.approx((51 / 101 + 1) / 2)
    assert done.map_attacked == done.map50_attacked == pytest.approx(51 / 101 / 2)


def test_an_adapter_without_candidates_serves_the_goals_that_remove():
    plain = Quarters(candidates=False)
    done = yoao.detect(plain, [IMAGE, scene({})], eps=0.3)
    assert done.status == ["fooled", "no_objects"] and not seen(plain, done.adversarial[0])
    with pytest.raises(yoao.InputError, match="candidate_logits"):
        yoao.detect(plain, [IMAGE], goal="mislabel")


def test_the_callers_state_is_left_as_found():
    model, image, state = copy.deepcopy(MODEL).train(), IMAGE.clone(), torch.get_rng_state()
    yoao.detect(model, image[None], method="pgd")
    assert model.training and model.slope.grad is None
    assert torch.equal(image, IMAGE) and torch.equal(state, torch.get_rng_state())


def test_a_model_behind_a_function_is_attacked_in_evaluation_mode():
    model, modes = copy.deepcopy(MODEL).train(), []
    model.register_forward_hook(lambda *_: modes.append(model.training))
    assert yoao.detect(lambda images: model(images), [IMAGE]).success.all()
    assert model.training and not any(modes)


def test_a_dataset_with_random_flips_is_refused():
    class Flipping(list):
        def __getitem__(self, row):
            return IMAGE.flip(2) if torch.rand(()) < 0.5 else IMAGE, {"boxes": [], "labels": []}

    with pytest.raises(yoao.InputError, match="random transforms"):
        yoao.detect(MODEL, Flipping([0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"goal": "hide"}, "no goal 'hide'"),
        ({"classes": "purple"}, "no single class named 'purple'"),
        ({"classes": 3}, "no class 3"),
        ({"classes": []}, "classes is empty"),
        ({"targets": 1}, "Only mislabel"),
        ({"box": (6, 4, 3, 2)}, "not its width and height"),
        ({"box": "best"}, "A box is 'top'"),
        ({"threshold": 50}, "between 0 and 1"),
        ({"mask": torch.ones(3, 3)}, "does not fit"),
        ({"mask": "all"}, "'objects'"),
        ({"annotations": []}, "0 annotations for 1 images"),
        ({"annotations": [{"bbox": []}]}, "dictionary of boxes"),
        ({"annotations": [{"boxes": [[4, 4, 2, 2]], "labels": [0]}]}, "not width and height"),
        ({"annotations": [{"boxes": [[0, 0, 2, 2]], "labels": [3]}]}, "the label 3"),
        ({"images": IMAGE}, r"each \(channels, height, width\)"),
        ({"images": [IMAGE * 255]}, "outside bounds"),
        ({"images": []}, "at least one image"),
        ({"model": lambda images: torch.zeros(1, 5)}, "a dictionary for each"),
        ({"model": lambda images: [{"boxes": []}]}, "dictionary of boxes"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(yoao.InputError, match=message):
        yoao.detect(**{"model": MODEL, "images": [IMAGE]} | arguments)


@pytest.mark.parametrize("way", [{}, {"method": "tight"}, {"eps": 0.2, "mask": "objects"}])
def test_images_of_one_size_go_in_batches_with_the_same_results(way, tmp_path):
    images, sizes = [scene({n % 4: n % 3}) for n in range(5)] + [scene({})], []

    def model(batch):
        sizes.append(len(batch))
        return MODEL(batch)

    together = yoao.detect(
        model, images * 5, goal="vanish", batch_size=8, out=tmp_path / "a", **way
    )
    assert max(sizes) == 8
    apart = yoao.detect(MODEL, [*images, scene({1: 1}, 16, 16)], goal="vanish", **way)
    assert together.status == apart.status[:6] * 5 == (["fooled"] * 5 + ["no_objects"]) * 5
    torch.testing.assert_close(together.distance[24:], apart.distance[:6], rtol=0.02, atol=0)
    assert [len(found["boxes"]) for found in together.before[24:]] == [
        len(found["boxes"]) for found in apart.before[:6]
    ]
