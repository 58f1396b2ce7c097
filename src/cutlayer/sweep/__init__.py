"""Many runs from one file, their tuning and their comparison."""

from cutlayer.sweep.cells import SweepObserver, Work
from cutlayer.sweep.folder import SweepFolder
from cutlayer.sweep.runner import train_sweep

__all__ = ["SweepFolder", "SweepObserver", "Work", "train_sweep"]
