"""What yoao raises and warns of."""


class InputError(ValueError):
    """The caller's model, data or settings cannot be used; the message names the remedy."""


class NoGradientError(InputError):
    """The model cannot be differentiated, not even through a substitute backward pass."""


class AttackWarning(UserWarning):
    """The run finished, but its figures may not mean what they seem to."""


def brief(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one sentence."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.:')}" if lines else repr(error)
