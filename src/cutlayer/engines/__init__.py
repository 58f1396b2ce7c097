"""Engines compute what a method asks for, without knowing why."""

from cutlayer.engines.choice import Choice, choose_engine
from cutlayer.engines.interface import Correction, Engine, Start, Trained
from cutlayer.engines.job import Job
from cutlayer.engines.optimizer import Learner, Optimizer
from cutlayer.engines.queries import Scores, score
from cutlayer.engines.tally import Tally

__all__ = [
    "Choice",
    "Correction",
    "Engine",
    "Job",
    "Learner",
    "Optimizer",
    "Scores",
    "Start",
    "Tally",
    "Trained",
    "choose_engine",
    "score",
]
