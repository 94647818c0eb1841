"""Features that are not pixels: their own ranges, whole and fixed ones, extras, and tables."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import runs
import toys
import yoao
from yoao.attacks import METHODS
from yoao.attacks.runner import Runner
from yoao.tasks import Regression

LOWS = torch.tensor([0, 0, 18, -5, 100, 0.0])
HIGHS = torch.tensor([1, 4, 30, 5, 9000, 1e-3])
NAMES, WHOLE, SPEC = ["sex", "kids", "age", "x", "income", "dose"], [0, 1, 2], f"{__file__}:Scores"
FLAT = [(m, n) for m, n in toys.WITH_EVALUATE if m == "evaluate" or not METHODS[m].needs_images]


class Scores(nn.Module):
    """Linear in shares of the ranges."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.9, -0.7, 1.1, 1.5, -2.0, 1.2]))

    def forward(self, x, bonus=0):
        z = ((x - LOWS) / (HIGHS - LOWS) - 0.5) @ self.weight + bonus
        return torch.stack([0 * z, z], 1)


def rows(count=20):
    x = LOWS + (HIGHS - LOWS) * torch.rand(count, 6, generator=torch.Generator().manual_seed(0))
    x[:, WHOLE] = x[:, WHOLE].round()
    return x


@pytest.mark.filterwarnings("ignore:.*zero or non-finite gradient")
@pytest.mark.parametrize(("method", "norm"), FLAT)
def test_every_method_keeps_to_the_ranges_and_gives_each_row_its_extras(method, norm):
    model, x, bonus = Scores(), rows(), torch.linspace(-1, 1, 20)

    def strict(u, bonus):
        assert (u[:, WHOLE] == u[:, WHOLE].round()).all() and (u >= LOWS).all()
        return model(u, bonus)

    eps = {"linf": 0.3, "l2": 0.6, "l1": 1.0, "l0": 2}[norm]
    result = toys.attack(
        method, norm, strict, x, bounds=(LOWS, HIGHS), whole=WHOLE, fixed=[3], eps=eps, steps=10,
        extras={"bonus": bonus}, levels=None, batch_size=7,
    )  # fmt: skip
    found = result.adversarial
    assert torch.equal(result.success, strict(found, bonus).argmax(1) != model(x, bonus).argmax(1))
    assert result.success.any() and torch.equal(found[:, 3], x[:, 3]) and (found <= HIGHS).all()
    shares = toys.size((found - x) / (HIGHS - LOWS), norm)
    assert (shares <= eps * 1.0001).all()
    torch.testing.assert_close(result.distance[result.success], shares[result.success])


def least_distances(model, x, norm, whole):
    """Each choice of the whole features, with the others on their exact path to the boundary."""
    weight, widths, found = model.weight.detach().double(), (HIGHS - LOWS).double(), []
    choices = itertools.product(*(range(int(LOWS[k]), int(HIGHS[k]) + 1) for k in whole))
    choices, rest = torch.tensor(list(choices)).view(-1 if whole else 1, len(whole)), len(whole)
    for row, z in zip(x.double(), model(x)[:, 1].detach().double(), strict=True):
        w = -z.sign() * weight
        room = (HIGHS - row).where(w > 0, row - LOWS)[rest:] / widths[rest:]
        steps = (choices - row[:rest]) / widths[:rest]
        t, slope = torch.linspace(0, 1, 4001).double()[:, None] ** 2, w[rest:].abs()
        order = slope.argsort(descending=True)
        starts = torch.empty_like(room).scatter(0, order, room[order].cumsum(0)) - room
        path = {"linf": t + 0 * slope, "l2": 2 * t * slope, "l1": 6 * t - starts}[norm]
        path = path.clamp(min=0).minimum(room)
        places = torch.searchsorted(path @ slope, z.abs() - steps @ w[:rest])
        moves = torch.cat([steps, path[places.clamp(max=4000)]], 1)
        found.append(toys.size(moves, norm).where(places <= 4000, torch.inf).min())
    return torch.stack(found).float()


@pytest.mark.parametrize("whole", [[], WHOLE])
@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_tight_and_evaluate_meet_the_closed_form(norm, whole):
    model, x = Scores(), rows()
    exact = least_distances(model, x, norm, whole)
    threat = {"bounds": (LOWS.numpy(), HIGHS.tolist()), "whole": whole, "norm": norm}
    result = yoao.attack(model, x, method="tight", **threat)
    assert ((result.distance / exact - 1).abs() < 0.02).all()
    eps = float(exact.sort().values[9:11].mean())
    found = yoao.evaluate(model, x, eps=eps, **threat)
    assert found.robust_accuracy == pytest.approx(float((exact > eps).float().mean()))


def test_extras_follow_their_rows_through_chunks_and_bind_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(Runner, "chunk_size", lambda self, entries: 8)
    linear, x, shifts = toys.linear(classes=1), toys.images(20), np.linspace(-9, 9, 20)

    def model(u, shift, word):
        return linear(u)[:, 0] + shift + torch.tensor([len(text) for text in word])

    extras = {"shift": shifts, "word": ["a" * row for row in range(20)]}
    y, task = model(x, torch.tensor(shifts), extras["word"]).detach(), Regression(0.1)
    result = yoao.attack(model, x, y, task=task, extras=extras, out=tmp_path)
    assert result.success.all() and result.clean_metrics["mae"] < 1e-5
    with pytest.raises(yoao.InputError, match="extra shift is not the same"):
        yoao.attack(model, x, y, task=task, extras=extras | {"shift": -shifts}, out=tmp_path)


@pytest.mark.parametrize("own", [{"targets": [0, 1] * 10}, {"mask": torch.ones(20, 3, 8, 8)}])
def test_targets_and_masks_are_refused_where_their_rows_have_no_order(own):
    loader = torch.utils.data.DataLoader(toys.images(20), 4, shuffle=True)
    with pytest.raises(yoao.InputError, match="shuffle=False"):
        yoao.attack(toys.linear(), loader, **own)


def test_extras_are_refused_where_their_rows_have_no_order():
    loader = torch.utils.data.DataLoader(rows(), 4, shuffle=True)
    with pytest.raises(yoao.InputError, match="shuffle=False"):
        yoao.attack(Scores(), loader, bounds=(LOWS, HIGHS), extras={"bonus": torch.zeros(20)})


def test_a_data_frame_names_its_features():
    frame = pytest.importorskip("pandas").DataFrame(rows().numpy(), columns=NAMES)
    bounds = frame.min(), frame.max()
    result = yoao.attack(Scores(), frame, bounds=bounds, whole=["kids"], fixed=["sex", "age"])
    assert torch.equal(result.adversarial[:, [0, 2]], rows()[:, [0, 2]]) and result.success.any()
    assert "<td>income</td>" in result._repr_html_()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bounds": (0, 1)}, r"bounds=\(lows, highs\)"),
        ({"bounds": (LOWS, (LOWS + HIGHS) / 2)}, "outside its range"),
        ({"bounds": (HIGHS, LOWS)}, "no lower"),
        ({"bounds": (LOWS, HIGHS * torch.inf)}, "finite"),
        ({"bounds": (LOWS[:5], HIGHS[:5])}, "an entry for each feature"),
        ({"eps": 5, "norm": "linf"}, "share of each range"),
        ({"whole": [3]}, "feature 3 is declared whole"),
        ({"whole": [1, 1, 1, 0, 0, 0]}, "mask of True and False"),
        ({"fixed": ["age"]}, "give its index"),
        ({"levels": 256}, "one grid for all"),
        ({"extras": {"bonus": torch.zeros(3)}}, "3 rows for 20"),
        ({"extras": {"bonus": 1.0}}, "functools.partial"),
        ({"extras": {"other": torch.zeros(20)}}, "unexpected keyword"),
    ],
)
def test_bad_features_name_their_cause(changes, message):
    with pytest.raises(yoao.InputError, match=message):
        yoao.attack(Scores(), rows(), **{"bounds": (LOWS, HIGHS)} | changes)


def table(name="people.csv", delimiter=",", mark=".", above=""):
    x, bonus = rows(), torch.linspace(-1, 1, 20)
    labels = Scores()(x, bonus).argmax(1).tolist()
    lines = [["id", *NAMES, "bonus", "label"]] + [
        [f"=p{n}", *(repr(v).replace(".", mark) for v in (*x[n].tolist(), float(bonus[n]))), str(y)]
        for n, y in enumerate(labels)
    ]
    Path(name).write_text(above + "\n".join(map(delimiter.join, lines)))
    return x, bonus


@pytest.mark.parametrize(
    "style", [{}, {"delimiter": ";", "mark": ","}, {"delimiter": "\t", "above": "Our people\n\n"}]
)
def test_a_table_of_features_from_the_command(command, style):
    x, bonus = table(**style)
    Path("ranges.csv").write_text("feature,low,high\nIncome,100,9000\nx,-5,\n")
    words = "--extras", "bonus", "--fixed", "sex", "--ranges", "ranges.csv", "--method", "tight"
    status, printed = command(*words, model=SPEC, data="people.csv")
    assert status == 0 and runs.summary()["clean_accuracy"] == 1
    assert "whole: sex, kids, age" in " ".join(printed.split())
    header, *lines = Path("run/images/examples.csv").read_text().splitlines()
    assert header.split(",") == ["id", *NAMES] and lines[0].startswith("'=p0,")
    found = torch.tensor([[float(cell) for cell in line.split(",")[1:]] for line in lines])
    assert (Scores()(found, bonus).argmax(1) != Scores()(x, bonus).argmax(1)).all()
    widths = x.amax(0) - x.amin(0)
    widths[3], widths[4] = x[:, 3].max() + 5, 8900
    distances = torch.tensor([float(row["distance"]) for row in runs.rows()])
    torch.testing.assert_close(((found - x) / widths).norm(dim=1), distances, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1,2,0\n3,4,1", "--label-column"),
        ("a,b,label\n1,2,0\n3,,1\n5,6,1", "line 3: b is empty"),
        ("a,b,town,label\n1,2,Ulm,0\n3,4,Bonn,1", "town is 'Ulm'"),
        ("a;b;label\n1,234;2;0\n3,500;4;1", "decimals or thousands"),
        ("a;b;label\n1,5;2;0\n3.25;4;1", "line 3.*decimal commas"),
        ("id,a,b,label\np,1,2,0\nq,3,4,1\nTotal,4,6,1", "line 4.*no input"),
        ("a,b,label\n1,2,0.5\n3,4,1.25", "--task"),
    ],
)
def test_an_unclear_table_is_refused_with_its_line(tmp_path, text, message):
    (path := tmp_path / "table.csv").write_text(text)
    with pytest.raises(yoao.InputError, match=message):
        yoao.load_data(path)


def test_a_model_that_names_its_features_gets_them_in_its_order(tmp_path):
    (path := tmp_path / "table.csv").write_text("b,note,a,y\n−1.5,x,2,0\n3,z,4,1", "utf-8")
    model = nn.Linear(2, 2)
    model.feature_names = ["a", "b"]
    assert yoao.load_data(path, model)[0][0].tolist() == [2, -1.5]


def test_splits_limits_and_arrays_keep_the_ranges_of_all_rows(tmp_path):
    text = "a,b,split,y\n1,0.5,train,2.5\n9,0.1,train,1\n4,0.3,test,7\n5,0.2,test,8"
    (path := tmp_path / "table.csv").write_text(text)
    data = yoao.load_data(path, task=Regression(1), limit=1)
    assert data[0][0].tolist() == pytest.approx([4, 0.3]) and data[0][1].tolist() == [7]
    assert len(data) == 1 and data.features.ranges[1].tolist() == [9, 0.5]
    np.savez(tmp_path / "rows.npz", x=rows(), y=Scores()(rows()).argmax(1))
    result = yoao.attack(Scores(), yoao.load_data(tmp_path / "rows.npz", limit=5))
    assert result.success.all() and not result.adversarial[:, WHOLE].frac().any()
