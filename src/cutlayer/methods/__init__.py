"""The training methods, one file each."""

from cutlayer.methods.method import Context, Method, Placement, State
from cutlayer.methods.registry import METHODS, method_faults

__all__ = ["METHODS", "Context", "Method", "Placement", "State", "method_faults"]
