"""The state that the steps of one pipeline run share, and the records in its history."""

import random
from random import Random
from typing import Literal, NotRequired, Required, TypedDict, cast

from msgspec import Struct, field

from ..content.messages import Message
from ..inference.model_call import TrackingTextSink
from ..models.model import Request, Stop
from .model_resolver import ModelResolver
from .query import PipelineQuery

type CancelReason = Literal["quorum", "deadline", "hedge"]


class CallRecord(TypedDict, total=False):
    """The history entry of one model call.

    Attributes:
        model: The model name.
        time: The duration of the call in seconds, excluding `queued`.
        queued: The seconds spent waiting for a rate limit or a budget.
        in_tokens: The input token count.
        out_tokens: The output token count.
        cached_tokens: The input tokens read from the provider's cache.
        usd: The cost in US dollars, or None if the model has no price.
        estimated: Present if the provider did not report usage.
        stop: The stop reason, if the call returned a reply.
        error: The `repr` of the error, if the call failed or its reply was empty.
        cancelled: The reason for cancellation, if the call was cancelled.
        hedge: Present if the call was a hedged (second) request.
    """

    model: Required[str]
    time: float
    queued: float
    in_tokens: int
    out_tokens: int
    cached_tokens: int
    usd: float | None
    estimated: bool
    stop: Stop
    error: str
    cancelled: CancelReason
    hedge: bool


class StepRecord(TypedDict):
    """The history entry of one step. A custom step may add keys through `Stage.notes`.

    Attributes:
        step: The class name of the step.
        outputs: The responses that the step returned.
        llm_calls: One record for each model call, in start order.
        step_time: The duration of the step in seconds.
        fallback: The reason why the step used its fallback behaviour.
        votes: The vote count of each answer, for a voting step.
        rounds: The number of iterations, for `Repeat`.
    """

    step: str
    outputs: list[str]
    llm_calls: list[CallRecord]
    step_time: float
    fallback: NotRequired[str]
    votes: NotRequired[dict[str, int]]
    rounds: NotRequired[int]


class RunState(Struct):
    """The state shared by the steps of one pipeline run."""

    query: PipelineQuery
    resolver: ModelResolver
    caller_request: Request | None = None
    """The request to the pipeline, if the pipeline is called as a model."""
    text_sink: TrackingTextSink | None = None
    # The module has the methods of `Random`, and seeding a new instance costs as much as a fork.
    random: Random = cast(Random, random)
    history: list[StepRecord] = field(default_factory=list)
    truncated_responses: set[str] = field(default_factory=set)
    """The responses that were truncated by `max_tokens`."""
    tool_call_message: Message | None = None
    """The last step's reply, if that reply calls the caller's tools."""
    last_error: Exception | None = None
    """The error of the most recent failed call."""
    queued_seconds: float = 0.0
    """The total delay that rate limits and budgets added to the steps."""
