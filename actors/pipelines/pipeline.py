"""The entry points that run a list of steps: `run` for one query, and `Pipeline` as a model."""

import random
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import override

from sennit.runtime import OnEvent, Runtime
from sennit.runtime.lowlevel import choose_once, require_current_turn

from .. import runes as L
from ..content.messages import Message
from ..errors import BadRequest, BudgetExceeded, ModelError, NoOutput
from ..inference.model_call import TrackingTextSink
from ..models.model import Model, Reply, Request, TextSink
from .model_resolver import Client, ModelRegistry, ModelResolver
from .query import PipelineQuery
from .run_state import RunState, StepRecord
from .stage import Step, run_steps, walk_steps
from .steps.generation import Aggregate, Propose, Synthesize, Vote
from .validation import validate_steps


async def run(
    pipeline: Sequence[Step],
    query: str,
    client: Client | ModelRegistry | None = None,
    *,
    seed: int | None = None,
    on_event: OnEvent | None = None,
    runtime: Runtime | None = None,
    key: str | None = None,
) -> tuple[str, list[StepRecord]]:
    """Run a list of steps on a query.

    A failed model call is recorded in the history, and does not raise. An exception raised by a
    step propagates with the records of the completed steps in its `history` attribute.

    Args:
        pipeline: The steps, in execution order.
        query: The user's query.
        client: Resolves the model names in the steps: `Models(…)` or a `Client` function.
        seed: Makes the random steps reproducible.
        on_event: Called with each event of the run.
        runtime: The runtime in which the steps run.
        key: Identifies the run in the store, so that repeating it replays the completed calls.

    Returns:
        The first response of the last step ("" if there is none), and one record per step.

    Raises:
        TypeError: An argument, a step or an agent has the wrong type.
        ValueError: A field of a step is invalid, or a model name cannot be resolved.
    """
    resolver = ModelResolver(client)
    validate_steps(pipeline, resolver)
    state = RunState(PipelineQuery.from_text(query), resolver)
    try:
        definition = partial(_run_seeded_steps, state, pipeline, seed)
        responses = await L.run(definition, on_event=on_event, runtime=runtime, key=key)
    except Exception as error:
        with suppress(AttributeError):
            error.history = state.history  # type: ignore[attr-defined]
        raise
    if key is not None and not responses:
        # Otherwise every later run with this key would replay the failures of a provider outage.
        await (runtime or Runtime.current()).stored.retry_failures(key)
    return responses[0] if responses else "", state.history


class Pipeline(Model):
    """A model that runs a list of steps on the conversation, and streams the last step.

    Args:
        steps: The steps, in execution order.
        client: Resolves the model names in the steps: `Models(…)` or a `Client` function.
        name: The model name in events and history records.
        seed: Makes the random steps reproducible.

    Raises:
        TypeError: An argument, a step or an agent has the wrong type.
        ValueError: A field of a step is invalid, or a model name cannot be resolved.
    """

    composite = True

    def __init__(
        self,
        steps: Sequence[Step],
        client: Client | ModelRegistry | None = None,
        *,
        name: str = "Pipeline",
        seed: int | None = None,
    ) -> None:
        self._resolver = ModelResolver(client)
        validate_steps(steps, self._resolver)
        self.steps = tuple(steps)
        self.name = name
        self.seed = seed

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        # A custom step may request any model name, so the key then includes the entire client.
        is_built_in = all(
            type(step).__module__.startswith("sennit.") for step in walk_steps(self.steps)
        )
        models = self._resolver if is_built_in else self._resolver.client
        return {"_cast": models, "steps": self.steps, "seed": self.seed}

    @override
    async def complete(self, request: Request, on_text: TextSink | None = None) -> Reply:
        if request.tools and not self._is_last_step_single_call():
            raise BadRequest(
                f"{self.name} supports `tools` only if its last step is one call, such as "
                "Aggregate."
            )
        text_sink = None if on_text is None else TrackingTextSink(on_text)
        state = RunState(PipelineQuery(request.conversation), self._resolver, request, text_sink)
        return await L.run(partial(self._generate_reply, state))

    async def _generate_reply(self, state: RunState) -> Reply:
        try:
            responses = await _run_seeded_steps(state, self.steps, self.seed)
        except ModelError as error:
            error.usage = await L.usage()
            raise
        usage = await L.usage()
        if state.tool_call_message is not None:
            return Reply(state.tool_call_message, usage, "tool", state.queued_seconds)
        if not responses or not responses[0]:
            cause = state.last_error
            if isinstance(cause, BudgetExceeded):
                raise cause
            detail = f" The last failed call raised: {cause}" if cause else ""
            if not usage.calls and not detail:
                detail = " No step called a model. Check that the first step is Propose."
            raise NoOutput(f"{self.name} produced no output.{detail}", usage=usage) from cause
        is_truncated = responses[0] in state.truncated_responses
        return Reply(
            Message("assistant", responses[0]),
            usage,
            "length" if is_truncated else "end",
            state.queued_seconds,
            capped=is_truncated,
        )

    def _is_last_step_single_call(self) -> bool:
        last_step = self.steps[-1] if self.steps else None
        if isinstance(last_step, Propose | Synthesize):
            return len(last_step.agents) == 1
        return isinstance(last_step, Aggregate | Vote)


async def _run_seeded_steps(state: RunState, steps: Sequence[Step], seed: int | None) -> list[str]:
    """Run `steps`. If `seed` is None in a journaled run, record a random seed for the replay."""
    if seed is None and (choice := choose_once(require_current_turn(), "seed", int)).scope:
        recorded_seed = await choice.load_recorded()
        seed = random.getrandbits(64) if recorded_seed is None else recorded_seed
        choice.record_value(seed)
    if seed is not None:
        state.random = random.Random(seed)
    return await run_steps(state, steps, [])
