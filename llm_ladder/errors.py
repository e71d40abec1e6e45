"""Errors that `ladder` reports in one line. Any other exception is a bug and shows a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

MAX_CAUSE_LENGTH = 300


class UsageError(Exception):
    """Invalid input or environment. The message names the cause, and then the remedy."""


@contextmanager
def translate_errors(
    context: str,
    remedy: str = "",
    error_types: tuple[type[BaseException], ...] = (Exception,),
) -> Iterator[None]:
    """Re-raise a library's exception as UsageError("CONTEXT: CAUSE. REMEDY")."""
    try:
        yield
    except UsageError:
        raise
    except error_types as error:
        message = " ".join(str(error).split())
        cause = message[:MAX_CAUSE_LENGTH].rstrip(".") or type(error).__name__
        raise UsageError(f"{context}: {cause}. {remedy}".strip()) from error
