"""The types that define a benchmark case."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from ..contenders.trial import Metric

BASELINE_NAME = "floor"
"""The name of the hand-written baseline in the report."""


class Library(Struct, frozen=True):
    """A module of setup functions for Sennit, the baseline or a peer.

    Args:
        name: The default name of the library's subjects in the report.
        module: The module name, relative to the `contenders` package.
        distributions: The distributions that a peer requires, starting with the peer itself.
            If empty, the module runs in the current interpreter.
        get_unavailable_reason: Returns why the module cannot run on this machine, or `None`.
    """

    name: str
    module: str
    distributions: tuple[str, ...] = ()
    get_unavailable_reason: Callable[[], str | None] | None = None

    def __call__(self, setup_function: str, name: str | None = None, **options: Any) -> Subject:
        """Create a subject from one of the module's setup functions.

        Args:
            setup_function: The name of the function.
            name: The subject's name in the report. Defaults to the library's name.
            **options: Overrides of the case's options, such as fewer `iterations` for a slow peer.

        Returns:
            The subject.
        """
        return Subject(name or self.name, self, setup_function, options)


class Subject(Struct, frozen=True):
    """One implementation that a case measures."""

    name: str
    library: Library
    setup_function: str
    options: dict[str, Any]


class Target(Struct, frozen=True):
    """An upper bound on Sennit's measurement.

    Args:
        limit: The maximum ratio to the lowest measurement of `against`, or the maximum absolute
            value if `against` is empty.
        against: The names of the reference subjects.
    """

    limit: float
    against: tuple[str, ...] = ()


class BenchmarkCase(Struct, frozen=True):
    """A workload and the subjects that run it. Each case is one row of the report.

    Args:
        name: The row name, which the command line selects.
        title: A description of one measured operation.
        job: The `module:function`, relative to the `contenders` package, that calls, measures and
            checks each subject's operation.
        options: Parameters of the job and the subjects. `iterations` is the number of operations
            in a round.
        subjects: The implementations to measure, starting with Sennit.
        target: The bound that determines the verdict, if any.
        metric: The quantity to measure.
        model: The model name, which selects the fake provider's response.
        is_slow: Whether a round takes about a second. A slow case runs fewer rounds.
    """

    name: str
    title: str
    job: str
    options: dict[str, Any]
    subjects: list[Subject]
    target: Target | None = None
    metric: Metric = "cpu"
    model: str = "plain"
    is_slow: bool = False

    @property
    def uses_virtual_clock(self) -> bool:
        """Whether the subjects run on the virtual clock."""
        return self.metric in ("p95", "requests")

    def should_run(self, subject_name: str, round_index: int) -> bool:
        """Return whether the subject runs in the round with index `round_index`."""
        # The other metrics are deterministic, or their job repeats the measurement itself.
        if self.metric not in ("cpu", "process"):
            return round_index == 0
        reference_names = self.target.against if self.target else ()
        is_primary = subject_name in (self.subjects[0].name, BASELINE_NAME, *reference_names)
        interval = (3 if self.is_slow else 1) if is_primary else 6
        return round_index % interval == 0
