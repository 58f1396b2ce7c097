"""How values rank among others, which is all that an AUC depends on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def share_below(values: NDArray[Any], others: NDArray[Any]) -> NDArray[np.float64]:
    """For each value, the share of the others that are lower. A tie counts a half.

    The mean is the AUC. scikit-learn checks its input for longer than a short round takes.
    """
    ordered = np.sort(others)
    ends = np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")
    return np.asarray(ends / (2 * len(others)))
