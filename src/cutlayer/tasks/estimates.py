"""This module gives scores their 95% intervals in closed form.

Most are a mean of one term a row within strata: the AUC by DeLong et al. (1988), the balanced
accuracy over the classes, and a mean error. Two models' terms subtract row by row, which gives a
paired interval for their difference.
"""

from dataclasses import dataclass

import numpy as np

from cutlayer.tasks.ranking import share_below
from cutlayer.tasks.task import NpArray

Interval = list[float]
_Z = 1.959963984540054


@dataclass(frozen=True)
class Estimate:
    value: float
    strata: list[NpArray]  # its variance is the sum of the variances of their means

    def half_width(self) -> float | None:
        """Return half the interval. Welch's degrees of freedom widen it for a class of few rows."""
        from scipy.special import stdtrit  # slow to import

        sizes = np.array([len(terms) for terms in self.strata])
        if sizes.min() < 2:
            return None
        parts = np.array([terms.var(ddof=1) for terms in self.strata]) / sizes
        if parts.sum() < 1e-30:  # a perfect score on a few rows is not a certain one
            return None
        freedom = parts.sum() ** 2 / (parts**2 / (sizes - 1)).sum()
        return float(stdtrit(freedom, 0.975) * np.sqrt(parts.sum()))

    def of_an_error(self) -> Interval | None:
        margin = self.half_width()
        return None if margin is None else [max(0.0, self.value - margin), self.value + margin]

    def of_a_share(self) -> Interval | None:
        margin = self.half_width()
        return None if margin is None else _on_the_logit_scale(self.value, margin)


def auc(values: NpArray, positive: NpArray) -> Estimate | None:
    ones, zeros = values[positive], values[~positive]
    if not len(ones) or not len(zeros):
        return None
    strata = [share_below(ones, zeros), 1 - share_below(zeros, ones)]
    return Estimate(float(strata[0].mean()), strata)


def balanced_accuracy(labels: NpArray, hits: NpArray) -> Estimate:
    classes = np.unique(labels)
    strata = [hits[labels == label] / len(classes) for label in classes]
    return Estimate(float(sum(terms.mean() for terms in strata)), strata)


def mean(terms: NpArray) -> Estimate:
    return Estimate(float(terms.mean()), [terms])


def wilson(count: float, total: int) -> Interval:
    """Return Wilson's interval for a share, which holds near 0 and 1 too.

    >>> [round(end, 3) for end in wilson(9, 10)]
    [0.596, 0.982]
    """
    middle = (count + _Z**2 / 2) / (total + _Z**2)
    margin = _Z * (count * (total - count) / total + _Z**2 / 4) ** 0.5 / (total + _Z**2)
    return [max(0.0, middle - margin), min(1.0, middle + margin)]


def _on_the_logit_scale(share: float, margin: float) -> Interval:
    """Lay the margin out where the ends stay between 0 and 1."""
    from scipy.special import expit, logit

    return [float(expit(logit(share) + side * margin / (share * (1 - share)))) for side in (-1, 1)]
