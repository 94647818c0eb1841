import math
import random

import pytest

from yoao.core import intervals


def test_wilsons_interval_has_its_published_values():
    # Newcombe 1998, Table I.
    assert intervals.of_share(81, 263)[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert intervals.of_share(0, 20)[1:] == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize(
    ("interval", "truth"), [(intervals.of_mean, 1), (intervals.of_median, math.log(2))]
)
def test_the_truth_is_inside_95_percent_of_the_time(interval, truth):
    draw = random.Random(0).expovariate
    found = [interval([draw(1) for _ in range(150)]) for _ in range(1000)]
    assert 0.93 < sum(low <= truth <= high for _, low, high in found) / 1000 < 0.975


def test_failures_make_a_median_infinite():
    assert intervals.of_median([1.0] * 50 + [math.inf] * 51) == (None, 1.0, None)
