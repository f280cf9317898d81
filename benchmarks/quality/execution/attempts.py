"""Running an attempt, and storing its answer in the journal.

A journal key lists the IDs of all attempts that its record depends on, so that deleting an attempt
also deletes the judge's and the scorer's records about it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import batched

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from sennit.actors import (
    BudgetExceeded,
    ContextOverflow,
    InvalidOutput,
    L,
    Message,
    Model,
    ModelError,
    NoOutput,
    Refused,
    TooManySteps,
    Truncated,
    Usage,
)
from sennit.actors.accounting.meter import get_current_meter
from sennit.actors.middleware.budget import DEFAULT_OUTPUT_TOKENS
from sennit.adapters.util.extras import MissingExtra
from sennit.runtime import Runtime, StoreError
from sennit.runtime.lowlevel import require_current_turn, set_journal_scope, stored_as

from .timing import AttemptTimingObserver, StepCost

MAX_ERROR_LENGTH = 500
_KEY_PREFIX = "eval"
# Concurrent deletions share one commit.
_DELETE_BATCH_SIZE = 1000
# The candidate causes these errors, so retrying them would bias the comparison in its favour.
_CANDIDATE_ERRORS = ContextOverflow, InvalidOutput, NoOutput, Refused, TooManySteps, Truncated


@stored_as("sennit.benchmarks.quality.attempts:Attempt")
class Attempt(Struct, frozen=True):
    """One request to a candidate or a judge. It can be sent to another process."""

    key: str | None
    """The journal key, which is derived from all other fields. None if there is no store."""
    model: Model
    messages: tuple[Message, ...]
    temp: float | None = None
    max_tokens: int | None = None
    output: type | None = None
    """The type of a structured reply. `Answer.text` is then that reply's JSON."""


@stored_as("sennit.benchmarks.quality.attempts:Answer")
class Answer(Struct, frozen=True, gc=False, omit_defaults=True):
    """The result of an attempt. Its encoded field names are stored in journals."""

    text: str
    usage: Usage
    seconds: float | None
    """The latency without queue time. None if some calls were replayed from the journal."""
    error: str | None = None
    steps: tuple[StepCost, ...] = ()
    failed_calls: int = 0
    truncated: bool = field(default=False, name="cut")
    """Whether the reply reached `max_tokens`."""
    inner_error: str | None = None
    """The error of the first failed call, if the attempt succeeded without that call."""
    from_journal: bool = field(default=False, name="kept")
    """Whether this run read the answer from the journal instead of calling the model."""


type Runner = Callable[[Attempt], Awaitable[Answer]]


def create_journal_key(*ids: str) -> str | None:
    """Return the run key for `ids`, or None if the current runtime has no store."""
    return None if Runtime.current().store is None else "/".join((_KEY_PREFIX, *ids))


async def delete_journal_records(ids: Iterable[str]) -> None:
    """Delete every evaluation run whose key contains one of `ids`."""
    if (runtime := Runtime.current()).store is None:
        return
    storage, deleted_ids, keys = runtime.stored, set(ids), []
    async for key in storage.keys():
        prefix, *key_ids = key.split("/")
        if prefix == _KEY_PREFIX and not deleted_ids.isdisjoint(key_ids):
            keys.append(key)
    for batch in batched(keys, _DELETE_BATCH_SIZE, strict=False):
        await asyncio.gather(*map(storage.delete_run, batch))


async def run_attempt(attempt: Attempt, remote_runner: Runner | None = None) -> Answer:
    """Run `attempt`, or read its answer from the journal.

    Args:
        attempt: The request and its journal key.
        remote_runner: Calls `run_uncached_attempt` in another process. By default the model is
            called in this process.

    Returns:
        The answer. If the model failed, its `error` is set.

    Raises:
        BudgetExceeded: The evaluation's budget is exhausted.
        MissingExtra: The model requires an extra that is not installed.
        StoreError: The journal cannot be read or written.
    """
    execution = _AttemptExecution(attempt, remote_runner)
    try:
        answer = await L.run(
            execution if attempt.key is None else partial(L.once, execution, Answer),
            key=attempt.key,
            model=attempt.model,
            messages=attempt.messages,
            on_event=None if remote_runner else execution.observer,
        )
    except _TransientFailure as failure:
        return failure.answer
    return answer if execution.started else replace(answer, from_journal=True)


async def run_uncached_attempt(attempt: Attempt) -> Answer:
    """Run `attempt` without reading or writing the journal."""
    execution = _AttemptExecution(attempt, None)
    return await L.run(
        execution, model=attempt.model, messages=attempt.messages, on_event=execution.observer
    )


def format_error(error: BaseException) -> str:
    """Return the type and message of `error` as valid Unicode of limited length."""
    text = f"{type(error).__name__}: {error}"[:MAX_ERROR_LENGTH]
    return text.encode(errors="replace").decode()


@stored_as("sennit.benchmarks.quality.attempts:_Outage")
class _TransientFailure(Exception):
    """Raised instead of returning `answer`, so that the next run retries the failed calls."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer


class _AttemptExecution:
    """The definition that an attempt runs.

    It is a callable object because `L.once` would fingerprint the arguments of a `partial`, and
    `attempt.key` already identifies the request.
    """

    def __init__(self, attempt: Attempt, remote_runner: Runner | None) -> None:
        self.observer = AttemptTimingObserver()
        self.started = False
        self._attempt = attempt
        self._remote_runner = remote_runner

    async def __call__(self) -> Answer:
        attempt, remote_runner, self.started = self._attempt, self._remote_runner, True
        if remote_runner is not None or not (attempt.model.composite or attempt.output):
            # The attempt has a single step, so a record of that step would duplicate the answer.
            set_journal_scope(require_current_turn(), None)
        if remote_runner is not None:
            return await remote_runner(attempt)
        return await _call_model(attempt, self.observer)


async def _call_model(attempt: Attempt, observer: AttemptTimingObserver) -> Answer:
    observer.start_timer()
    text, error_message, errors = "", None, observer.errors
    try:
        reply = await L.assistant(attempt.output, temp=attempt.temp, max_tokens=attempt.max_tokens)
        text = reply if attempt.output is None else msgspec.json.encode(reply).decode()
    except Exception as error:
        text = error.text if isinstance(error, ModelError) else ""
        error_message = format_error(error)
        errors.append(error)
    for fatal_error in filter(_is_fatal, errors):
        # The measurement is invalid even if a pipeline continued without the failed call.
        raise fatal_error
    answer = Answer(
        text,
        await L.usage(),
        observer.get_latency(),
        error_message,
        tuple(observer.step_costs),
        observer.failed_call_count,
        observer.truncated,
        format_error(errors[0]) if errors and error_message is None else None,
    )
    if attempt.key is not None and not all(_is_candidate_error(error, attempt) for error in errors):
        raise _TransientFailure(answer)
    return answer


def _is_candidate_error(error: Exception, attempt: Attempt) -> bool:
    if isinstance(error, Truncated) and attempt.max_tokens is None and get_current_meter().budgets:
        # A budget, not the candidate, limits a call without `max_tokens` to this many tokens.
        return error.usage.out_tokens != DEFAULT_OUTPUT_TOKENS
    return isinstance(error, _CANDIDATE_ERRORS)


def _is_fatal(error: Exception) -> bool:
    """Return whether `error` aborts the attempt instead of counting as a failed answer."""
    if isinstance(error, BudgetExceeded):
        # If the evaluation has no budget, the exceeded budget is one that the candidate set.
        return bool(get_current_meter().budgets)
    return isinstance(error, MissingExtra | StoreError)
