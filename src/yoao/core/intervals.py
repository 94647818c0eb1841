"""95% confidence intervals, as (estimate, low, high). What does not exist is None."""

import math
import statistics
from collections.abc import Sequence

Z = statistics.NormalDist().inv_cdf(0.975)
Interval = tuple[float | None, float | None, float | None]


def of_share(hits: int, count: int) -> Interval:
    """Wilson's interval, which holds at 0% and 100% too."""
    if not count:
        return None, None, None
    centre = (hits + Z**2 / 2) / (count + Z**2)
    half = Z * math.sqrt(hits * (count - hits) / count + Z**2 / 4) / (count + Z**2)
    return hits / count, max(centre - half, 0), min(centre + half, 1)


def of_mean(values: Sequence[float]) -> Interval:
    if len(values) < 2:
        return values[0] if values else None, None, None
    mean, half = statistics.fmean(values), Z * statistics.stdev(values) / math.sqrt(len(values))
    return mean, max(mean - half, 0), mean + half


def of_median(values: Sequence[float]) -> Interval:
    """From the ranks alone, so failures can count as infinite."""
    if not values:
        return None, None, None
    ordered = sorted(values)
    outside = round((len(values) - Z * math.sqrt(len(values))) / 2) - 1
    ends = (ordered[outside], ordered[-1 - outside]) if outside >= 0 else (math.inf, math.inf)
    median, low, high = (v if v < math.inf else None for v in (statistics.median(values), *ends))
    return median, low, high
