"""The actor that runs one step: it supervises the step's model calls and records them."""

from asyncio import get_running_loop
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any, Protocol, cast

from msgspec.structs import replace

from sennit.runtime.lowlevel import require_current_turn, start_fork

from ..content.conversation import EMPTY_CONVERSATION, Conversation
from ..events import StepEnded, StepStarted
from ..models.model import Request
from ..strands.state import StrandState
from ..strands.strand import Strand, run_definition
from .fanout import FanOut
from .model_resolver import DEFAULT_MAX_TOKENS, DEFAULT_TEMP, ModelSpec
from .run_state import CallRecord, RunState, StepRecord

type Prompts = str | Conversation | Sequence[str | Conversation]


class CallOptions(Protocol):
    """The fields common to all built-in steps that call models."""

    @property
    def temp(self) -> float:
        """The sampling temperature."""

    @property
    def max_tokens(self) -> int:
        """The maximum number of output tokens per call."""

    @property
    def deadline(self) -> float | None:
        """The timeout in seconds, measured from the start of the step."""

    @property
    def hedge(self) -> float | None:
        """The delay in seconds before each pending request is sent a second time."""


class Step(Protocol):
    """A pipeline step: any object with an `apply` method.

    A step may also define `check(resolver)`, which runs before the pipeline's first model call
    and receives the pipeline's `ModelResolver`.
    """

    async def apply(self, stage: Stage, /) -> list[str]:
        """Run the step.

        Args:
            stage: The query, the input responses, and methods that call models.

        Returns:
            The responses to pass to the next step.
        """


class Stage(Strand):
    """The context passed to `Step.apply`.

    Attributes:
        query: The text of the pipeline's query.
        responses: The output of the previous step.
        random: The run's random number generator, which `seed` makes reproducible.
        notes: Additional keys for this step's history record.
        pipeline_query: The query together with its conversation, for building prompts.
    """

    def __init__(
        self, state: RunState, responses: list[str], *, is_last: bool, is_final_generator: bool
    ) -> None:
        super().__init__(StrandState(state.query.conversation))
        self.pipeline_query = state.query
        self.query = state.query.text
        self.responses = responses
        self.random = state.random
        self.notes: dict[str, Any] = {}
        self._run_state = state
        self._call_records: list[CallRecord] = []
        self._is_last = is_last
        self._is_final_generator = is_final_generator
        self._start_time = get_running_loop().time()

    async def ask(
        self,
        agents: Sequence[ModelSpec],
        prompts: Prompts,
        temp: float = DEFAULT_TEMP,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        *,
        quorum: int | None = None,
        deadline: float | None = None,
        hedge: float | None = None,
    ) -> list[str | None]:
        """Call all `agents` concurrently, and add the calls to this step's record.

        Args:
            agents: Model names, adapters, `Agent` classes or pipelines.
            prompts: One prompt for all agents, or one prompt per agent.
            temp: The sampling temperature.
            max_tokens: The maximum number of output tokens per call.
            quorum: The number of replies after which the pending calls are cancelled.
            deadline: The seconds after which the pending calls are cancelled.
            hedge: The seconds after which each pending request is sent a second time.

        Returns:
            The reply text of each agent, or None if its call failed or was cancelled.

        Raises:
            ValueError: `prompts` is a sequence whose length differs from that of `agents`.
        """
        template = Request(EMPTY_CONVERSATION, (), None, temp, max_tokens)
        fan_out = self._create_fan_out(agents, prompts, template)
        return await fan_out.gather_replies(quorum, deadline, hedge)

    async def generate_responses(
        self,
        options: CallOptions,
        agents: Sequence[ModelSpec],
        prompts: Prompts,
        *,
        is_output: bool = True,
    ) -> list[str | None]:
        """Call `agents` as `ask` does, applying the request options of the pipeline's caller.

        `is_output` means that the first reply is the step's first output. In the last step, that
        reply can be streamed and can call the caller's tools.
        """
        template = Request(EMPTY_CONVERSATION, (), None, options.temp, options.max_tokens)
        quorum = getattr(options, "quorum", None)
        is_pipeline_output = is_output and self._is_last
        if (caller := self._run_state.caller_request) is not None:
            is_final = self._is_final_generator
            template = Request(
                EMPTY_CONVERSATION,
                caller.tools if is_pipeline_output else (),
                caller.output,
                caller.temp if is_final and caller.temp is not None else options.temp,
                caller.max_tokens if is_final and caller.max_tokens else options.max_tokens,
            )
        fan_out = self._create_fan_out(agents, prompts, template)
        if is_pipeline_output and quorum is None and options.hedge is None:
            fan_out.text_sink = self._run_state.text_sink
        timeout = self.get_remaining_time(options.deadline)
        return await fan_out.gather_replies(quorum, timeout, options.hedge)

    def get_remaining_time(self, deadline: float | None) -> float | None:
        """Return the seconds until `deadline`, which is measured from the start of this step."""
        return deadline and max(deadline - (get_running_loop().time() - self._start_time), 0)

    async def run_steps(self, steps: Sequence[Step], responses: list[str]) -> list[str]:
        """Run nested `steps` on `responses`. Their records precede this step's in the history."""
        return await run_steps(
            self._run_state,
            steps,
            responses,
            is_nested=True,
            has_final_generator=self._is_final_generator,
        )

    async def apply_step(self, step: Step) -> list[str]:
        """Apply `step`, publish its events, and append its record to the history."""
        turn, name, start_time = require_current_turn(), type(step).__name__, perf_counter()
        turn.publish_event(StepStarted, name)
        outputs = await step.apply(self)
        if not isinstance(outputs, list):
            raise TypeError(f"{name}.apply must return a list of responses, got {outputs!r}.")
        record = {
            "step": name,
            "outputs": list(outputs),
            "llm_calls": self._call_records,
            "step_time": perf_counter() - start_time,
            **self.notes,
        }
        self._run_state.history.append(cast(StepRecord, record))
        turn.publish_event(StepEnded, record)
        return outputs

    def _create_fan_out(
        self, agents: Sequence[ModelSpec], prompts: Prompts, template: Request
    ) -> FanOut:
        def build_request(prompt: str | Conversation) -> Request:
            query = self.pipeline_query
            if isinstance(prompt, str):
                prompt = query.build_prompt(prompt)
            conversation = query.append_trailing_messages(prompt, has_tools=bool(template.tools))
            return replace(template, conversation=conversation)

        if isinstance(prompts, str | Conversation):
            requests = [build_request(prompts)] * len(agents)
        else:
            requests = [build_request(prompt) for prompt in prompts]
        return FanOut(self._run_state, agents, requests, self._call_records)


async def run_steps(
    state: RunState,
    steps: Sequence[Step],
    responses: list[str],
    *,
    is_nested: bool = False,
    has_final_generator: bool = True,
) -> list[str]:
    """Run `steps` in order, each in its own `Stage`, and return the output of the last.

    The final generator is the pipeline's last step that generates responses. It receives the
    caller's `temp` and `max_tokens`. `has_final_generator` is false if it is outside `steps`.
    """
    generator_indexes = [index for index, step in enumerate(steps) if _is_generator_step(step)]
    runtime = require_current_turn().cell.runtime
    for index, step in enumerate(steps):
        stage = Stage(
            state,
            responses,
            is_last=not is_nested and index == len(steps) - 1,
            is_final_generator=has_final_generator and generator_indexes[-1:] == [index],
        )
        definition = partial(stage.apply_step, step)
        responses = await start_fork(runtime, stage, run_definition, definition).wait_for_result()
    return responses


def walk_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield each step, followed by the steps nested in it."""
    for step in steps:
        yield step
        yield from walk_steps(getattr(step, "steps", ()))


def _is_generator_step(step: Step) -> bool:
    if hasattr(step, "steps"):
        return any(map(_is_generator_step, step.steps))
    return hasattr(step, "max_tokens") and not getattr(step, "is_selection_only", False)
