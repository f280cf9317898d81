"""Measurements and their evaluation against a target. `--json` serializes these types."""

from typing import Literal

from msgspec import Struct, field

from .case import Target

type Status = Literal["measured", "absent", "unsupported", "failed"]
type Verdict = Literal["met", "missed", "not judged", "failed", "no target", "skipped"]


class Measurement(Struct, frozen=True):
    """The result of one subject in one case.

    Args:
        subject_name: The subject's name in the report.
        status: Whether the subject was measured.
        value: The minimum of `round_values`, or `None` if there is none. Lower is better.
        detail: The peer's version, or the reason that `value` is `None`.
        round_values: The value measured in each round.
    """

    subject_name: str = field(name="contender")
    status: Status
    value: float | None = None
    detail: str = ""
    round_values: tuple[float, ...] = field(default=(), name="rounds")


class CaseResult(Struct, frozen=True):
    """The measurements and the verdict of one case.

    Args:
        name: The case's name.
        title: The case's title.
        unit: The unit of the measured values.
        measurements: One measurement for each subject, starting with Sennit.
        target: The case's target, if any.
        score: The ratio or absolute value that was compared with `target.limit`.
        verdict: The outcome of the comparison.
    """

    name: str
    title: str
    unit: str
    measurements: list[Measurement] = field(name="figures")
    target: Target | None
    score: float | None
    verdict: Verdict

    @property
    def passed(self) -> bool:
        """Whether `--check` accepts the verdict."""
        return self.verdict in ("met", "no target", "skipped")


def evaluate_target(
    measurements: list[Measurement], target: Target | None
) -> tuple[float | None, Verdict]:
    """Return the score and the verdict of Sennit, which is first in `measurements`.

    One reference subject is sufficient for `missed`, but `met` requires a value from every
    reference subject that this machine supports.
    """
    sennit = measurements[0]
    if sennit.value is None:
        return None, "skipped" if sennit.status == "unsupported" else "failed"
    if target is None:
        return None, "no target"
    references = [
        measurement
        for measurement in measurements
        if measurement.subject_name in target.against and measurement.status != "unsupported"
    ]
    values = [reference.value for reference in references if reference.value is not None]
    if target.against and not values:
        return None, "not judged"
    score = sennit.value / min(values, default=1)
    if score > target.limit:
        return score, "missed"
    return score, "met" if len(values) == len(references) else "not judged"
