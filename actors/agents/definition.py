"""What an agent class declares, and the functions that read its tools and its state type."""

import inspect
import pickle
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from copy import deepcopy
from enum import Enum, auto
from functools import lru_cache, partial
from types import MethodType
from typing import TYPE_CHECKING, Any, ClassVar, Final, cast, get_origin, get_type_hints

from msgspec.structs import replace

from sennit.runtime.lowlevel import read_annotations, resolve_type_alias

from ..content.messages import Image, Message
from ..models.model import ModelLike
from ..strands.state import DEFAULT_MAX_STEPS, Memory
from ..strands.strand import Strand, get_current_strand
from ..tools.tool import (
    Tool,
    ToolOptions,
    as_tool,
    create_function_tool,
    get_tool_options,
    is_toolset,
    load_tools,
)


class _Sentinel(Enum):  # Unlike an `object()`, a member keeps its identity in another process.
    NO_STATE = auto()


NO_STATE: Final = _Sentinel.NO_STATE
"""The state of an agent that has not accessed it yet."""


class AgentDefinition(Strand):
    """The attributes that a subclass of `Agent` declares. `Agent` documents them."""

    model: ModelLike | None = None
    system: str = ""
    tools: Sequence[Any] = ()
    memory: Memory | None = None
    temp: float | None = None
    max_tokens: int | None = None
    max_steps: int = DEFAULT_MAX_STEPS
    state_version: ClassVar[int] = 1
    stored_name: ClassVar[str]
    context_variables: ClassVar[Sequence[ContextVar[Any]]] = ()

    __sennit_default_state__: ClassVar[Any] = NO_STATE
    __sennit_shared_tools__: ClassVar[tuple[type, list[Any], Mapping[str, Tool]] | None] = None

    if TYPE_CHECKING:

        async def chat(self, text: str, *images: Image) -> str:
            """Defined by `Agent`."""
            raise NotImplementedError

        async def messages(self) -> list[Message]:
            """Defined by `Agent`."""
            raise NotImplementedError

    @classmethod
    def migrate(cls, state: Any, version: int) -> Any:
        """Convert a stored state to the next version. Override it when raising `state_version`.

        Args:
            state: The stored state, as plain JSON values.
            version: The version of `state`.

        Returns:
            The state in the format of `version + 1`.
        """
        return state


def cache_per_class[C, T](function: Callable[[C], T]) -> Callable[[C], T]:
    """Cache a function of a class. Unlike `lru_cache`, this keeps the parameter's type."""
    return lru_cache(maxsize=1024)(function)


async def load_agent_tools(agent: AgentDefinition) -> Mapping[str, Tool]:
    """Return an agent's tools. A class shares one mapping if all of its tools are static."""
    cls, sources = type(agent), agent.tools
    if not sources:
        return _get_method_tools(cls)
    if (shared := cls.__sennit_shared_tools__) is not None and shared[:2] == (cls, list(sources)):
        return shared[2]
    tools = await load_tools([*_get_method_tools(cls).values(), *sources])
    if sources is cls.tools and not any(map(is_toolset, sources)):
        cls.__sennit_shared_tools__ = cls, list(sources), tools
    return tools


def rebind_tool(tool: Tool, agent: AgentDefinition, clone: AgentDefinition) -> Tool:
    """Return a tool that is a bound method of `agent` as the same method of `clone`."""
    if getattr(tool.source, "__self__", None) is not agent:
        return tool
    rebound = as_tool(MethodType(tool.source.__func__, clone))
    return replace(tool, function=rebound.function, source=rebound.source)


@cache_per_class
def _get_method_tools(cls: type[AgentDefinition]) -> dict[str, Tool]:
    """Return the `@tool` methods. An override is a tool too, and inherits `approval`."""
    options_by_name: dict[str, ToolOptions] = {}
    for base in reversed(cls.__mro__):
        for name, value in vars(base).items():
            if (options := get_tool_options(value)) is not None:
                if options.approval is None and name in options_by_name:
                    options = replace(options, approval=options_by_name[name].approval)
                options_by_name[name] = replace(options, name=options.name or name)
    tools = (
        _bind_to_current_agent(create_function_tool(method, options, skip=1))
        if inspect.isfunction(inspect.getattr_static(cls, name))
        else create_function_tool(method, options)
        for name, options in options_by_name.items()
        if (method := getattr(cls, name)) is not None
    )
    return {tool.name: tool for tool in tools}


def _bind_to_current_agent(unbound: Tool) -> Tool:
    """Look up `self` at each call, so that all instances can share one set of tools."""

    def call_method(**arguments: Any) -> Awaitable[Any]:
        transaction = get_current_strand()[1].transaction
        assert transaction is not None
        return unbound.function(transaction.agent, **arguments)

    return replace(unbound, function=call_method)


def create_initial_state(cls: type[AgentDefinition]) -> Any:
    """Return a new state for an agent of this class."""
    if (state_type := get_state_type(cls)) is None:
        raise AttributeError(f"{cls.__name__} has no state. Declare it: `state: SomeStruct`.")
    if cls.__sennit_default_state__ is not NO_STATE:
        return copy_state(cls.__sennit_default_state__)
    try:
        return state_type()
    except TypeError as error:
        raise TypeError(
            f"{cls.__name__} cannot create its initial state ({error}). "
            "Give every field a default, or assign `self.state` in `__init__`."
        ) from None


@cache_per_class
def get_state_type(cls: type[AgentDefinition]) -> Callable[[], Any] | None:
    """Return the type of the class's state, from its annotation or its default value."""
    default = cls.__sennit_default_state__
    state_type = _find_state_annotation(cls) or (None if default is NO_STATE else type(default))
    if not hasattr(state_type, "model_dump"):  # Pydantic makes this check itself.
        for base in getattr(get_origin(state_type) or state_type, "__mro__", ()):
            for name, value in vars(base).items():
                is_mutable = isinstance(value, list | dict | set) and not name.startswith("_")
                if is_mutable and "ClassVar" not in str(read_annotations(base).get(name)):
                    raise TypeError(
                        f"{base.__name__}.{name} belongs to the class, so every {cls.__name__} "
                        f"would share it. Make it a field of a struct: `{name}: … = {value!r}`."
                    )
    return state_type


@cache_per_class
def declares_state(cls: type[AgentDefinition]) -> bool:
    """Return whether the class has a state annotation or a default state."""
    has_annotation = any("state" in read_annotations(base) for base in cls.__mro__)
    return has_annotation or cls.__sennit_default_state__ is not NO_STATE


def _find_state_annotation(cls: type[AgentDefinition]) -> Callable[[], Any] | None:
    for base in cls.__mro__:
        if (annotation := read_annotations(base).get("state")) is not None:
            # Resolved alone, since other annotations may name what only a type checker imports.
            holder = type("Holder", (), {"__annotations__": {"state": annotation}})
            holder.__module__ = base.__module__
            try:
                hint = get_type_hints(holder, None, vars(base))["state"]
                return cast(Callable[[], Any], resolve_type_alias(hint))
            except NameError:
                if cls.__sennit_default_state__ is not NO_STATE:
                    return None
                raise TypeError(
                    f"The state type of {cls.__name__}, {annotation}, is not defined in its "
                    f"module. Assign an initial value: `state = {annotation}()`."
                ) from None
    return None


def snapshot_state(state: Any) -> Callable[[], Any]:
    """Return a function, to be called at most once, that gives a deep copy of this state."""
    if state is NO_STATE:
        return lambda: NO_STATE
    try:
        # Ten times as fast as `deepcopy`, and most snapshots are never loaded.
        return partial(pickle.loads, pickle.dumps(state, pickle.HIGHEST_PROTOCOL))
    except Exception:  # It holds a local class or a `Ref`, or a tool's thread has modified it.
        copy = deepcopy(state)
        return lambda: copy


def copy_state(state: Any) -> Any:
    """Return a deep copy of the state."""
    return snapshot_state(state)()
