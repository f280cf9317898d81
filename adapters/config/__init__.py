"""`sennit.toml`: the named models, pipelines and agents that all commands share."""

import tomllib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from sennit.actors import Agent, Model, ModelLike
from sennit.actors.models.model import as_model

from .builder import ConfigBuilder, create_unlisted_model
from .errors import ConfigError, wrap_config_errors
from .loader import load_toml

__all__ = ["Config", "ConfigError", "load_config"]

_DEFAULT_FILE_NAME = "sennit.toml"
_BUILT_IN_CONFIG = """
[models]
small = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
brief = { model = "small", system = "Answer in one short sentence." }

[[pipelines.mix]]
step = "Propose"
agents = ["brief", "brief", "brief"]
temp = 0.3
max_tokens = 96

[[pipelines.mix]]
step = "Aggregate"
agent = "small"
prompt = "Use the responses to answer the query in one short sentence."
temp = 0.0
max_tokens = 128
"""


class Config:
    """A loaded configuration. Create one with `load_config`.

    Attributes:
        path: The configuration file, or None for the built-in configuration.
        default: The name of the default model or pipeline.
        models: Every entry as a model, in file order.
        agents: The entries that are agent classes.
    """

    def __init__(self, path: Path | None, entries: Mapping[str, ModelLike], default: str) -> None:
        self.path = path
        self.default = default
        self.models = {name: as_model(entry) for name, entry in entries.items()}
        self.agents = select_agent_classes(entries)

    @property
    def names(self) -> list[str]:
        """The names of all entries, in file order."""
        return list(self.models)

    def model(self, name: str | None = None) -> Model:
        """Resolve a name to a model. For untrusted names, use `models` instead.

        Args:
            name: One of `names`, or any `PROVIDER:MODEL`. Defaults to `default`.

        Returns:
            The configured model, or a new adapter for `PROVIDER:MODEL`.

        Raises:
            ConfigError: `name` is neither an entry nor a valid `PROVIDER:MODEL`.
        """
        name = self.default if name is None else name
        if name in self.models:
            return self.models[name]
        with wrap_config_errors(str(self.path or f"No {_DEFAULT_FILE_NAME} in this directory")):
            return create_unlisted_model(name, self.models, Path())


def select_agent_classes(entries: Mapping[str, object]) -> dict[str, type[Agent]]:
    """Return the entries that are agent classes."""
    return {
        name: entry
        for name, entry in entries.items()
        if isinstance(entry, type) and issubclass(entry, Agent)
    }


def load_config(path: str | PathLike[str] | None = None) -> Config:
    """Load and validate a configuration file, and import the Python objects that it references.

    Args:
        path: The file to load. Defaults to `./sennit.toml` or, if that does not exist, to a
            built-in mixture that runs on a small local model.

    Returns:
        The configuration, with all of its models and pipelines constructed.

    Raises:
        ConfigError: The file is unreadable or invalid, or an import failed.
    """
    if path is None and not Path(_DEFAULT_FILE_NAME).exists():
        return Config(None, *ConfigBuilder(Path(), tomllib.loads(_BUILT_IN_CONFIG)).build_entries())
    path = Path(_DEFAULT_FILE_NAME if path is None else path)
    with wrap_config_errors(str(path)):
        return Config(path, *ConfigBuilder(path.parent, load_toml(path)).build_entries())
