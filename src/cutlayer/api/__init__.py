"""The public functions, which `cutlayer` re-exports."""

from cutlayer.api.advising import advise
from cutlayer.api.auditing import audit_privacy
from cutlayer.api.cutting import cut_points, cuts
from cutlayer.api.deploying import join, keys, serve
from cutlayer.api.measuring import measure_bounds, measure_stability
from cutlayer.api.predicting import predict
from cutlayer.api.predictions import Predictions
from cutlayer.api.reporting import report
from cutlayer.api.result import Result
from cutlayer.api.running import demo, run
from cutlayer.api.starter import init

__all__ = [
    "Predictions",
    "Result",
    "advise",
    "audit_privacy",
    "cut_points",
    "cuts",
    "demo",
    "init",
    "join",
    "keys",
    "measure_bounds",
    "measure_stability",
    "predict",
    "report",
    "run",
    "serve",
]
