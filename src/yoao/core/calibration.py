"""What has to be measured of a model before its answers can be taken as verdicts."""

import torch
from torch import Tensor

from yoao.core import backends
from yoao.core.oracle import Oracle
from yoao.core.outputs import spread

TF32_ALLOWANCE = 2  # times the error on a few inputs
REPEATS = 16  # that must agree, for draws to be put down to another thread


def calibrate(oracle: Oracle, x: Tensor) -> None:
    network, x = oracle.network, x[: oracle.batch_size]
    rows = torch.arange(len(x), device=x.device)
    if network.may_draw and not network.randomised:
        first, *others = oracle.draws(x[:1], rows[:1], REPEATS)
        if not all(map(first.equal, others)):
            network.take_as_randomised()
    if backends.has_tf32(network.device) and network.gives_tensors and not network.randomised:
        usual = oracle.draw(x, rows)
        with backends.without_tf32():
            exact = oracle.draw(x, rows)
        error = ((usual - exact).abs().amax(1) / spread(exact)).nan_to_num(0, 0, 0)
        network.tf32_error = TF32_ALLOWANCE * float(error.max())
