"""Compare the accuracy, cost and latency of models, pipelines and agents on a dataset.

A candidate is one model, pipeline or agent. An attempt sends one item to one candidate. A round
is one attempt by every candidate on the same item, with the scores of their answers.
"""

from .datasets.items import Item
from .datasets.loader import read_items
from .errors import EvalError
from .evaluation import evaluate
from .execution.attempts import Answer, Attempt, run_attempt
from .reports.report import Report
from .scheduler import Progress
from .scoring.judges import Judge, Pairwise

__all__ = [
    "Answer",
    "Attempt",
    "EvalError",
    "Item",
    "Judge",
    "Pairwise",
    "Progress",
    "Report",
    "evaluate",
    "read_items",
    "run_attempt",
]
