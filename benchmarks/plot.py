"""Median norm against time, with one line for each method."""

import math
import re
from collections import defaultdict

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator


def plot_curve(rows, path):
    lines = defaultdict(list)
    for name, row in rows.items():
        if math.isfinite(row["median"]) and "optimised" not in name:
            lines[re.sub(r" \(.*|-\d+$", "", name)].append((row["ms"], row["median"]))
    figure = Figure(figsize=(7.5, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, points in lines.items():
        style = "o-" if name.startswith("yoao") else "s--"
        axes.plot(*zip(*sorted(points), strict=True), style, label=name)
    best = min(median for points in lines.values() for _, median in points)
    axes.set(xscale="log", xlabel="milliseconds per image", ylabel="median L2")
    axes.set_ylim(0.95 * best, 1.7 * best)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path)
