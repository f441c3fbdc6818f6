"""`InputError`, and the formatting of messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

# The errors that parsing a malformed record of a label or prediction file can raise.
RECORD_ERRORS = (KeyError, TypeError, ValueError, AttributeError, IndexError, OverflowError)


class InputError(ValueError):
    """A problem with a user's files or settings. Commands print it without a traceback."""


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message, in at most 300 characters."""
    return f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]


def format_count(number: float, noun: str) -> str:
    """Return `number` with the singular or plural of `noun`: '1 class', '2 classes'."""
    if number == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{number:.10g} {noun}{suffix}"


def format_names(names: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names`, and count the others: 'a, b and 7 more'."""
    text = ", ".join(names[:max_count])
    omitted_count = len(names) - max_count
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a question that names the closest of `known_names`, after a space, or else ''."""
    by_casefold = {known_name.casefold(): known_name for known_name in known_names}
    matches = get_close_matches(name.casefold(), by_casefold, n=1)
    return f" Is it meant to be {by_casefold[matches[0]]!r}?" if matches else ""
