"""Student's distribution. Importing SciPy for it would take as long as a small plan does."""

from functools import cache
from math import atan, cos, pi, sin, sqrt, tan


def below(freedom: int, value: float) -> float:
    """The chance of at most `value`, by the finite series in Abramowitz and Stegun, 26.7.3-4."""
    angle, odd = atan(value / sqrt(freedom)), freedom % 2
    total, term = 0.0, cos(angle) if odd else 1.0
    for power in range(odd + 2, freedom + 1, 2):
        total += term
        term *= cos(angle) ** 2 * (power - 1) / power
    within = (angle + sin(angle) * total) * 2 / pi if odd else sin(angle) * total
    return min(max((1 + within) / 2, 0.0), 1.0)


@cache
def quantile(freedom: int, chance: float) -> float:
    """The inverse of `below`. It is found by halving the angle's range, which has ends."""
    low, high = -pi / 2, pi / 2
    while low < (middle := (low + high) / 2) < high:
        if below(freedom, tan(middle)) < chance:
            low = middle
        else:
            high = middle
    return tan(high)
