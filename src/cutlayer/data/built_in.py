"""The small data sets that ship with scikit-learn, and so need no network."""

from collections.abc import Callable

from cutlayer.data.source import Source, checked_examples


def _digits() -> Source:
    from sklearn.datasets import load_digits  # slow to import, and most runs do without it

    digits = load_digits()
    images = digits.images[:, None] / 16
    return Source(checked_examples("digits", images, digits.target), labelled=True)


def _breast_cancer() -> Source:
    from sklearn.datasets import load_breast_cancer

    x, y = load_breast_cancer(return_X_y=True)
    return Source(checked_examples("breast-cancer", x, y), labelled=True, standardise=True)


BUILT_IN: dict[str, Callable[[], Source]] = {"digits": _digits, "breast-cancer": _breast_cancer}
