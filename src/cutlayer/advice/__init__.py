"""Which method, cut, step size, schedule and local steps suit the user's case, by measurement."""

from cutlayer.advice.advising import give_advice
from cutlayer.advice.folder import AdviceFolder
from cutlayer.advice.limits import Limits

__all__ = ["AdviceFolder", "Limits", "give_advice"]
