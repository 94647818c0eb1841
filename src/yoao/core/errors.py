"""What yoao raises and warns of."""


class InputError(ValueError):
    """The caller's model, data or settings cannot be used; the message names the remedy."""

    def __str__(self) -> str:
        return inert(super().__str__())


class NoGradientError(InputError):
    """The model cannot be differentiated, not even through a substitute backward pass."""


class AttackWarning(UserWarning):
    """The run finished, but its figures may not mean what they seem to."""


def inert(text: str) -> str:
    """On one line, and without the escape codes, as in a file's name, that a terminal obeys."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def brief(error: BaseException) -> str:
    """Another library's error, short enough to quote inside one sentence."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.:')}" if lines else repr(error)
