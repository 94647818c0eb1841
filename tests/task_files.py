"""The files that the manual's pages on tags, values, margins and features speak of."""

import re
from pathlib import Path


def write(outputs):
    """`outputs` are the model's, for photos/0.png and so on."""
    rows = list(enumerate(outputs.tolist()))
    tags = (f"{n}.png,{' '.join(str(k) for k, z in enumerate(row) if z > 0)}" for n, row in rows)
    Path("tags.csv").write_text("\n".join(["image,tags", *tags]))
    values = (",".join(map(str, [f"{n}.png", *row])) for n, row in rows)
    Path("values.csv").write_text("\n".join(["image,a,b,c,d,e", *values]))
    page = (Path(__file__).parent.parent / "docs/custom.md").read_text()
    Path("goals.py").write_text(re.search(r"^def .*?\n\n", page, re.M | re.S)[0])
    people = (f"{20 + 4 * n},{n % 4},{9000 * n + 0.5},{int(n > 5)}" for n in range(12))
    Path("people.csv").write_text("\n".join(["age,children,income,approved", *people]))
    Path("ranges.csv").write_text("feature,low,high\nage,18,90\nincome,0,200000")
    Path("credit.py").write_text("def build():\n    return lambda x: x[:, 2] / 5e4 - 1")
