"""Quick tests, on a few inputs, of what every verdict takes for granted.

That is: the answer to an input is the same each time, whatever came before it or comes with it. The
oracle is set up to allow for a model of which that is not true.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from yoao.core.errors import InputError, brief
from yoao.core.oracle import Oracle
from yoao.core.outputs import spread

ROWS, ROWS_ALONE = 4, 2
REPEATS = 3  # further passes, which catch a model that draws only now and then
# Rounding that differs between batch sizes by up to so many guards just widens the guard.
ROUNDING = 10
SETTLING_PASSES = 8
COUPLED_NOTE = (
    "The model's answer to an input depends on the rest of its batch, so each input was passed "
    "alone, which is slower."
)


def examine_repeatability(oracle: Oracle, x: Tensor, thorough: bool) -> None:
    x = x[: min(ROWS, oracle.batch_size)]
    first = oracle.draw(x, torch.arange(len(x), device=x.device))
    if not oracle.network.randomised:
        check_repeatable(oracle, x, first, REPEATS * thorough)


def check_repeatable(oracle: Oracle, x: Tensor, first: Tensor, repeats: int) -> None:
    network, rows = oracle.network, torch.arange(len(x), device=x.device)

    def moved(logits: Tensor, unit: Callable[[Tensor], Tensor] = network.guard) -> float:
        before = first[: logits.shape[-2]]
        return float(((logits - before).abs().amax(-1) / unit(before)).nan_to_num(0).max())

    # One test for all three faults, since an ordinary model has none.
    try:
        alone = torch.cat([oracle.outputs(x[row, None], row[None]) for row in rows[:ROWS_ALONE]])
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"The model fails on a single input ({brief(error)}); it must take any batch size, so "
            "give its batch norms running statistics, and keep no state between calls."
        ) from error
    if moved(alone) <= 0.5 and not repeats:
        return
    if moved(torch.stack(oracle.draws(x, rows, repeats + 2))) > 0.5:
        refuse_memory(oracle, x, rows)
        network.take_as_randomised()  # by a generator of its own
    elif moved(alone) > ROUNDING:
        network.coupling, network.notes[COUPLED_NOTE] = moved(alone, spread), None
    elif moved(alone) > 0.5:
        network.rounding *= 2 * moved(alone)


def refuse_memory(oracle: Oracle, x: Tensor, rows: Tensor) -> None:
    """Noise is as large after any input. Memory fades, or grows steadily, while one is repeated."""
    other = x.flip(1)

    def after(earlier: Tensor) -> Tensor:
        oracle.draws(earlier, rows, SETTLING_PASSES)
        return torch.stack(oracle.draws(x, rows, SETTLING_PASSES))

    answers = torch.stack([after(earlier) for earlier in (other, x, other, x)]).flatten(2)
    steps = answers.diff(dim=1)
    # Successive differences of independent draws have a correlation of −1/2.
    correlation = (steps[:, 1:] * steps[:, :-1]).sum() / steps.square().sum()
    fading = steps[::2, 0].norm(dim=1).min() > 10 * steps[:, 1:].norm(dim=2).max()
    if correlation > 0.2 or fading:
        raise InputError(
            "The model's answer depends on the inputs that came before, so no verdict would hold; "
            "wrap it in a function that resets its state before each call."
        )
