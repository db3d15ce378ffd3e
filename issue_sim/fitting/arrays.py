"""The kinds of array that fitting computes with."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Wholes = NDArray[np.int64]


def means_by(classes: Wholes, values: Floats) -> Floats:
    """For each value, the mean of its class."""
    return (np.bincount(classes, values) / np.maximum(1, np.bincount(classes)))[classes]
