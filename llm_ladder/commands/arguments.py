"""Argument types that several commands share."""

import argparse
import math
from collections.abc import Callable


def create_number_parser(
    number_type: type[float], minimum: float, maximum: float = math.inf
) -> Callable[[str], float]:
    """Return an argparse `type` that accepts finite numbers from `minimum` to `maximum`."""

    def parse_number(text: str) -> float:
        value = number_type(text)
        if not minimum <= value <= maximum or value == math.inf:
            bounds = f"{minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise argparse.ArgumentTypeError(f"{text} is not {bounds}")
        return value

    parse_number.__name__ = "number"  # argparse prints "invalid number value"
    return parse_number
