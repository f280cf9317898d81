"""The benchmarks of `sennit bench`: Sennit against hand-written baselines and peer libraries.

`rows` defines the cases, `harness` runs and reports them, and `contenders` contains the code that
runs in the measured processes.
"""

from .harness import report
from .harness.case import BenchmarkCase, Library, Target
from .harness.results import CaseResult, Measurement
from .harness.runner import DEFAULT_ROUND_COUNT, BenchmarkRunner
from .rows import CASES, select_cases

__all__ = [
    "CASES",
    "DEFAULT_ROUND_COUNT",
    "BenchmarkCase",
    "BenchmarkRunner",
    "CaseResult",
    "Library",
    "Measurement",
    "Target",
    "report",
    "select_cases",
]
