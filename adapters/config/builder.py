"""Construction of models, pipelines and agent classes from a parsed configuration."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

from sennit import actors
from sennit.actors import Agent, Fallback, Model, ModelLike, Pipeline, Price, Step
from sennit.actors.models.model import as_model
from sennit.actors.pipelines.validation import MAX_NESTING
from sennit.runtime.lowlevel import get_signature, stored_as

from ..model_registry import make_model
from .errors import add_error_location, check_allowed_names, require_string
from .importing import import_object

_BUILT_IN_STEPS = {
    name: step_class
    for name, step_class in vars(actors).items()
    if hasattr(step_class, "apply") and hasattr(step_class, "_fields")
}


@stored_as("sennit.adapters.config.reader:Reader")
class ConfigBuilder:
    """Builds the entries of one TOML document. An invalid entry raises `ValueError`.

    The builder is also the client of the pipelines that it builds. Their steps therefore refer to
    models by name, and `history` records those names.
    """

    def __init__(self, directory: Path, document: dict[str, Any]) -> None:
        check_allowed_names(document, ["models", "pipelines", "default"], "section")
        self._directory = directory.resolve()
        self._default_name = document.pop("default", None)
        self._definitions: dict[str, tuple[str, Any]] = {}
        """The section and the TOML value of each entry."""
        self._built_entries: dict[str, ModelLike] = {}
        self._build_stack: list[str] = []
        self._reference_depths: dict[str, int] = {}
        """The length of the longest chain of references that starts at each entry."""
        for section, table in document.items():
            if not isinstance(table, dict):
                raise ValueError(f"`{section}` must be a table, with the header [{section}].")
            for name, definition in table.items():
                if name in self._definitions:
                    raise ValueError(f"{name!r} is both a model and a pipeline. Rename one entry.")
                self._definitions[name] = section, definition

    def build_entries(self) -> tuple[dict[str, ModelLike], str]:
        """Return every entry by name, and the name of the default entry."""
        if not self._definitions:
            raise ValueError('The file names no model. Add NAME = "PROVIDER:MODEL" to [models].')
        entries = {name: self._resolve_name(name) for name in self._definitions}
        default_name = self._default_name
        if default_name is None:
            pipeline_names = (name for name in entries if self._definitions[name][0] == "pipelines")
            default_name = next(pipeline_names, next(iter(entries)))
        with add_error_location("default"):
            check_allowed_names([require_string(default_name)], entries, "model")
        return entries, default_name

    def resolve(self, name: str) -> Model:
        """Return the model for an entry's name or `PROVIDER:MODEL`, as a pipeline's `Resolver`."""
        return as_model(self._resolve_name(name))

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the state that determines how names resolve. Keys and order are stored data."""
        return {
            "_folder": self._directory,
            "_default": self._default_name,
            "_entries": self._definitions,
            "_made": self._built_entries,
            "_making": self._build_stack,
            "_heights": self._reference_depths,
        }

    def _resolve_name(self, name: str) -> ModelLike:
        """Return the entry or adapter for `name`. An entry is built on first use."""
        if name not in self._definitions:
            return create_unlisted_model(name, self._definitions, self._directory)
        stack, depths = self._build_stack, self._reference_depths
        if name in stack:
            cycle = " -> ".join([*stack[stack.index(name) :], name])
            raise ValueError(f"{name!r} would contain itself: {cycle}.")
        if len(stack) + depths.setdefault(name, 0) > MAX_NESTING:
            raise ValueError(f"References between entries must be at most {MAX_NESTING} deep.")
        if name not in self._built_entries:
            section, definition = self._definitions[name]
            build_entry = self._build_model if section == "models" else self._build_pipeline
            stack.append(name)
            with add_error_location(f"{section}.{name}", is_root=True):
                self._built_entries[name] = build_entry(name, definition)
            stack.pop()
        if stack:
            depths[stack[-1]] = max(depths[stack[-1]], depths[name] + 1)
        return self._built_entries[name]

    def _build_model(self, name: str, definition: Any) -> ModelLike:
        match definition:
            case str():
                return self._resolve_name(definition)
            case {"python": reference}:
                check_allowed_names(definition, ["python"], "option")
                imported = self._import_reference(reference)
                if isinstance(imported, list):
                    return Pipeline(imported, self, name=name)
                as_model(imported)  # Raises TypeError if `imported` is not model-like.
                return cast(ModelLike, imported)
            case {"fallback": [_, *_] as model_names}:
                check_allowed_names(definition, ["fallback"], "option")
                return Fallback(*map(self._resolve_name, map(require_string, model_names)))
            case {"provider": _, "system": _}:
                raise ValueError(
                    f"`system` needs an entry of its own that references {name!r}: "
                    f'{{ model = "{name}", system = "…" }}.'
                )
            case {"provider": provider, "model": model_name}:
                options = {k: v for k, v in definition.items() if k not in ("provider", "model")}
                if isinstance(options.get("price"), dict):
                    check_allowed_names(options["price"], Price.__struct_fields__, "price")
                return _create_adapter(
                    require_string(provider), require_string(model_name), self._directory, options
                )
            case {"model": model_name, "system": str(system_prompt)}:
                check_allowed_names(definition, ["model", "system"], "option")
                model = self._resolve_name(require_string(model_name))
                attributes = {"model": model, "system": system_prompt}
                return cast(type[Agent], type(name, (Agent,), attributes))
        keys = ", ".join(definition) if isinstance(definition, dict) else ""
        raise ValueError(
            'A model is defined by "PROVIDER:MODEL", or by a table with `provider` and `model`, '
            "with `python`, with `model` and `system`, or with a `fallback` list."
            + (f" The table has only: {keys}." if keys else "")
        )

    def _build_pipeline(self, name: str, definition: Any) -> ModelLike:
        if isinstance(definition, dict) and "python" in definition:
            return self._build_model(name, definition)
        if not isinstance(definition, dict) or "step" in definition:
            definition = {"steps": definition}
        check_allowed_names(definition, ["steps", "seed"], "option")
        if type(seed := definition.get("seed")) not in (int, type(None)):
            raise ValueError(f"`seed` must be an integer, got {seed!r}.")
        return Pipeline(self._build_steps(definition.get("steps")), self, name=name, seed=seed)

    def _build_steps(self, definitions: object) -> list[Step]:
        if not isinstance(definitions, list) or not definitions:
            raise ValueError(
                '`steps` must be a non-empty list of steps, such as [{ step = "Propose", … }].'
            )
        steps = []
        for step_number, definition in enumerate(definitions, 1):
            with add_error_location(f"step {step_number}"):
                steps.append(self._build_step(definition))
        return steps

    def _build_step(self, definition: object) -> Step:
        if not isinstance(definition, dict) or "step" not in definition:
            raise ValueError(
                'A step must be a table with the key `step`, such as { step = "Shuffle" }.'
            )
        fields = dict(definition)
        if ":" not in (step_name := require_string(fields.pop("step"))):
            check_allowed_names([step_name], _BUILT_IN_STEPS, "step")
        step_class = _BUILT_IN_STEPS.get(step_name) or self._import_reference(step_name)
        signature = get_signature(step_class)
        parameters = signature.parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            check_allowed_names(fields, parameters, f"{step_name} field")
        for field, value in fields.items():
            if field == "steps":
                fields[field] = self._build_steps(value)
            elif field in ("fn", "until") or (field == "extract" and ":" in require_string(value)):
                fields[field] = self._import_reference(value)
            elif field in ("agent", "agents"):
                # The step keeps the names. Resolving them here locates errors at this step.
                for model_name in value if isinstance(value, list) else [value]:
                    self._resolve_name(require_string(model_name))
        signature.bind(**fields)
        step: Step = step_class(**fields)
        return step

    def _import_reference(self, reference: object) -> Any:
        return import_object(require_string(reference), self._directory)


def create_unlisted_model(name: str, entry_names: Iterable[str], directory: Path) -> Model:
    """Create the adapter for `PROVIDER:MODEL`, or raise `ValueError` that lists `entry_names`."""
    provider, _, model_name = name.partition(":")
    if not model_name:
        check_allowed_names([name], [*entry_names, "PROVIDER:MODEL"], "model")
    return _create_adapter(provider, model_name, directory, {})


def _create_adapter(
    provider: str, model_name: str, directory: Path, options: dict[str, Any]
) -> Model:
    if provider == "local" and os.path.exists(directory / model_name):
        model_name = str(directory / model_name)
    return make_model(provider, model_name, **options)
