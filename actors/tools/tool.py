"""The `Tool` type, the `@tool` decorator, and conversion of typed functions to tools."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Final, Protocol, overload

from msgspec import Struct

from sennit.runtime.lowlevel import wait_shielded

from ..awaitables import to_awaitable
from ..models.model import Schema
from ..models.output_schema import create_decoder, decode_json
from .function_schema import OPTIONS_ATTRIBUTE, get_function_schema, unwrap_partial

_OBJECT_DECODER = create_decoder(dict[str, Any])


class Tool(Struct, frozen=True, eq=False):
    """A function that a model can call.

    Args:
        schema: The tool's name, description and argument schema.
        function: The async function, which receives the parsed arguments as keywords.
        parse: Converts the model's JSON to keyword arguments. If it raises `ValueError`, the
            message is sent to the model.
        approval: Whether each call waits for an approval decision.
        idempotent: Whether a call whose outcome was lost in a crash is retried, with the same
            `L.idempotency_key()`.
        source: The function from which the tool was created, if any.
    """

    schema: Schema
    function: Callable[..., Awaitable[Any]]
    parse: Callable[[str], dict[str, Any]] = partial(decode_json, _OBJECT_DECODER)
    approval: bool = False
    idempotent: bool = False
    source: Any = None

    @property
    def name(self) -> str:
        """The name by which the model calls the tool."""
        return self.schema.name


NO_TOOLS: Final[Mapping[str, Tool]] = MappingProxyType({})


class Toolset(Protocol):
    """A collection of tools that is loaded asynchronously, such as those of an MCP server."""

    async def tools(self) -> Sequence[Tool]:
        """Load and return the tools."""


class ToolOptions(Struct, frozen=True):
    """The arguments of `@tool`. An `approval` of None is inherited from the overridden method."""

    name: str | None = None
    approval: bool | None = None
    idempotent: bool = False


def validate_approval(approval: object) -> None:
    """Raise `TypeError` if `approval` is callable, because it would always be true."""
    if callable(approval):
        raise TypeError(
            f"`approval` must be true or false, got {approval!r}. For conditional approval, "
            "define two tools, and validate the arguments in the one that needs no approval."
        )


@overload
def tool[F: Callable[..., Any]](function: F, /) -> F: ...
@overload
def tool[F: Callable[..., Any]](
    *, name: str | None = None, approval: bool | None = None, idempotent: bool = False
) -> Callable[[F], F]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    approval: bool | None = None,
    idempotent: bool = False,
) -> Any:
    """Mark an agent's method, or a function, as a tool. Use as `@tool` or `@tool(…)`.

    Args:
        function: The function to mark. Its signature and docstring define the tool's schema.
        name: The tool name. Defaults to the name of the function.
        approval: Whether each call waits for an approval decision. None inherits the value from
            the overridden method.
        idempotent: Whether a call whose outcome was lost in a crash may be retried.

    Returns:
        `function` itself, or a decorator if `function` is omitted.

    Raises:
        TypeError: `approval` is callable.
    """
    validate_approval(approval)

    def attach_options[F: Callable[..., Any]](function: F) -> F:
        target = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        setattr(target, OPTIONS_ATTRIBUTE, ToolOptions(name, approval, idempotent))
        return function

    return attach_options if function is None else attach_options(function)


def get_tool_options(function: object) -> ToolOptions | None:
    """Return the `@tool` options of a function, method or callable object, or None."""
    for candidate in (function, getattr(function, "__func__", None), type(function).__call__):
        if isinstance(options := getattr(candidate, OPTIONS_ATTRIBUTE, None), ToolOptions):
            return options
    return None


def as_tool(source: Any) -> Tool:
    """Convert a function, a `Tool` or an `Agent` class to a `Tool`."""
    if isinstance(source, Tool):
        return source
    if hasattr(source, "as_tool"):
        return as_tool(source.as_tool())
    if not callable(source):
        raise TypeError(f"A tool must be a function, a Tool or an Agent class, got {source!r}.")
    return create_function_tool(source, get_tool_options(unwrap_partial(source)) or ToolOptions())


async def load_tools(sources: Iterable[Any]) -> dict[str, Tool]:
    """Return the tools of `sources` by name, loading toolsets and rejecting duplicate names."""
    tools_by_name: dict[str, Tool] = {}
    for source in sources:
        for loaded_tool in await source.tools() if is_toolset(source) else [as_tool(source)]:
            if tools_by_name.setdefault(loaded_tool.name, loaded_tool) is not loaded_tool:
                raise ValueError(
                    f"Tool names must be unique, got two tools named {loaded_tool.name!r}."
                )
    return tools_by_name


def is_toolset(source: object) -> bool:
    """Return whether `source` implements `Toolset`."""
    return not callable(source) and hasattr(source, "tools")


def create_function_tool(
    function: Callable[..., Any], options: ToolOptions, *, skip: int = 0
) -> Tool:
    """Create a tool from `function`, omitting its first `skip` parameters, such as `self`."""
    unwrapped = unwrap_partial(function)
    name = options.name or getattr(unwrapped, "__name__", type(unwrapped).__name__)
    schema, parse = get_function_schema(function, name, skip)
    async_function = _to_async_function(function, unwrapped)
    return Tool(schema, async_function, parse, bool(options.approval), options.idempotent, function)


def _to_async_function(
    function: Callable[..., Any], unwrapped: Any
) -> Callable[..., Awaitable[Any]]:
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(unwrapped).__call__
    ):
        return function
    if inspect.isgeneratorfunction(unwrapped):
        return lambda *args, **kwargs: to_awaitable(function(*args, **kwargs))
    return partial(_run_in_thread, function)


async def _run_in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from anyio import to_thread

    task = asyncio.ensure_future(to_thread.run_sync(partial(function, *args, **kwargs)))
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        # A thread cannot be cancelled. Wait for it, so that it cannot modify state after rollback.
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        await wait_shielded(task, task.cancel)
        raise
    return task.result()
