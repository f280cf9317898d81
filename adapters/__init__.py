"""Integrations with external systems. Each export is imported lazily, on first access."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .local import Local as Local
    from .mcp import MCP as MCP
    from .model_registry import Models as Models
    from .model_registry import make_model as make_model
    from .portal import Portal as Portal
    from .providers.models import Anthropic as Anthropic
    from .providers.models import Gemini as Gemini
    from .providers.models import OpenAIChat as OpenAIChat
    from .providers.models import OpenAIResponses as OpenAIResponses
    from .ray import RayRuntime as RayRuntime
    from .ray import WorkerLost as WorkerLost
    from .stores.postgres import Postgres as Postgres
    from .stores.sqlite import SQLite as SQLite
    from .tracing.otel import OpenTelemetry as OpenTelemetry
    from .tracing.recorder import Trace as Trace
    from .util.extras import MissingExtra as MissingExtra

_MODULE_BY_EXPORT = {
    "Anthropic": ".providers.models",
    "Gemini": ".providers.models",
    "Local": ".local",
    "MCP": ".mcp",
    "MissingExtra": ".util.extras",
    "Models": ".model_registry",
    "OpenAIChat": ".providers.models",
    "OpenAIResponses": ".providers.models",
    "OpenTelemetry": ".tracing.otel",
    "Portal": ".portal",
    "Trace": ".tracing.recorder",
    "Postgres": ".stores.postgres",
    "RayRuntime": ".ray",
    "SQLite": ".stores.sqlite",
    "WorkerLost": ".ray",
    "make_model": ".model_registry",
}

# Hidden from type checkers, which would otherwise accept any misspelled attribute.
if not TYPE_CHECKING:
    __all__ = list(_MODULE_BY_EXPORT)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_BY_EXPORT:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(_MODULE_BY_EXPORT[name], __name__)
        value = globals()[name] = getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return __all__
