"""Many runs from one file, and their comparison."""

from cutlayer.sweep.folder import SweepFolder
from cutlayer.sweep.runner import SweepObserver, train_sweep

__all__ = ["SweepFolder", "SweepObserver", "train_sweep"]
