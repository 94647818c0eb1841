"""Fits an oracle's batch size to its model, and tunes the model where the job repays that."""

import math

import torch
from torch import Tensor

from yoao.core.errors import InputError
from yoao.core.oracle import Oracle
from yoao.core.tuning import Recorder, TunedView, counting_saved_bytes, has_fast_bfloat16

# Tuning costs a few passes and a copy of the weights. It pays once gradient passes have moved
# about this many bytes of activations.
WORTH_TUNING_BYTES = 100 << 20
FEWEST_PASSES = 24  # Whatever the model, fewer cannot repay the four that setting up takes.
HALF_ERROR = 0.02  # the most that bfloat16 may move the logits, as a share of their spread


def fitted(
    oracle: Oracle, x: Tensor, count: int, gradients: int, allow_half: bool, fit_batch: bool
) -> Oracle:
    """For `count` inputs like `x`, of which each takes about so many `gradients`."""
    network, few = oracle.network, count * max(gradients, 1) <= FEWEST_PASSES
    # A detector may enlarge its input, whose size then says nothing.
    safe = Oracle(network, oracle.shape, None).batch_size if network.gives_tensors else 1
    if few or count * max(gradients // 4, 1) <= safe:
        return oracle
    x, recorder = oracle.batch(x[: min(2, oracle.batch_size)]), Recorder()
    rows = torch.arange(len(x), device=x.device)
    try:
        with torch.enable_grad(), counting_saved_bytes() as saved, recorder:
            reference = network(x.clone().requires_grad_()).detach()
    except (RuntimeError, MemoryError, InputError):
        return oracle  # The run proper meets the same fault, and explains it.
    oracle.cost.charge(rows)
    activation_bytes = max(sum(saved.values()), x.nbytes) // len(x)
    if fit_batch:
        oracle = oracle.using(batch_size=fitting_batch_size(activation_bytes, x.device))
    worthwhile = activation_bytes * count * gradients > WORTH_TUNING_BYTES
    if not worthwhile or network.randomised or oracle.source.substitute:
        return oracle
    allow_half &= network.dtype == torch.float32 and has_fast_bfloat16(x.device)
    rounding = network.rounding_share(reference)
    # In full precision, the view changes only convolutions.
    for half in [True] * allow_half + [False] * bool(recorder.convolutions):
        trial = oracle.using(view=(view := TunedView(recorder, half)))
        output, allowed = trial.source.around(network, 0)(x), HALF_ERROR if half else rounding
        oracle.cost.charge(rows)
        error = network.discrepancy(output, reference)
        if view.holds and error <= allowed:
            view.error, view.doubt = error, max(4 * error, allowed)
            return trial
    return oracle


def fitting_batch_size(activation_bytes: int, device: torch.device) -> int:
    def within(budget: int, most: int) -> int:
        return min(2 ** int(math.log2(max(budget // activation_bytes, 1))), most)

    if device.type == "cuda":
        # Not by what is free, or two runs would round differently. Running out halves it.
        return within(torch.cuda.get_device_properties(device).total_memory // 4, 2048)
    # On a CPU, larger batches lose more to the cache and to fresh pages than they save in Python.
    return max(within(300 << 20, 64), within(32 << 20, 512))
