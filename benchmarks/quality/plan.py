"""Selecting the items to evaluate, and creating each candidate's attempts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy

from msgspec import Struct

from sennit.actors import Dropout, Message, Model, ModelLike, Pipeline, Sample, Shuffle
from sennit.actors.models.model import as_model
from sennit.actors.pipelines.stage import walk_steps

from .datasets.items import Item
from .execution.attempts import Attempt, create_journal_key
from .execution.cache_key import compute_digest, compute_fingerprint


class SelectedItem(Struct, frozen=True, gc=False):
    """An item with its 1-based position in the dataset and its cache key."""

    number: int
    item: Item
    key: str
    """Derived from the prompt and context only, so the position and target can change."""


def select_items(
    items: Sequence[Item], limit: int | None, seed: int | None
) -> tuple[SelectedItem, ...]:
    """Return the first `limit` items or, with a `seed`, a sample that a higher `limit` extends."""
    occurrences: Counter[str] = Counter()
    selection = []
    for number, item in enumerate(items if seed is not None else items[:limit], 1):
        context = [(message.role, message.text) for message in item.context]
        digest = compute_digest(item.prompt, context)
        occurrences[digest] += 1
        selection.append(SelectedItem(number, item, f"{digest}.{occurrences[digest]}"))
    if seed is not None:
        selection.sort(key=lambda selected: compute_digest(str(seed), selected.key))
    return tuple(selection[:limit])


class CandidateSet:
    """The candidates, with the system prompt and sampling settings that they share."""

    def __init__(
        self,
        models: Mapping[str, ModelLike],
        system: str | None,
        temp: float | None,
        max_tokens: int | None,
        seed: int | None,
    ) -> None:
        self.names = list(models)
        self._system_messages = (Message("system", system),) if system else ()
        self._sampling = temp, max_tokens
        self._candidates = []
        for name, model_like in models.items():
            model = as_model(model_like)
            model_seed = str(seed) if seed is not None and _needs_seed(model) else None
            fingerprint = compute_fingerprint(model)
            digest = compute_digest(name, fingerprint, system, self._sampling, model_seed)
            self._candidates.append((model, digest, model_seed))
        self.digest = compute_digest(sorted(digest for _, digest, _ in self._candidates))

    def get_attempt_ids(self, selected: SelectedItem, repeat: int) -> list[str]:
        """Return the ID of each candidate's attempt in one round."""
        return [compute_digest(digest, selected.key, repeat) for _, digest, _ in self._candidates]

    def create_attempts(self, selected: SelectedItem, repeat: int) -> dict[str, Attempt]:
        """Return each candidate's attempt in one round, by attempt ID."""
        item, attempts = selected.item, {}
        messages = (*self._system_messages, *item.context, Message("user", item.prompt))
        attempt_ids = self.get_attempt_ids(selected, repeat)
        for attempt_id, (model, _, seed) in zip(attempt_ids, self._candidates, strict=True):
            if seed is not None and isinstance(model := copy(model), Pipeline):
                model.seed = int(compute_digest(seed, selected.key, repeat), 16)
            key = create_journal_key(attempt_id)
            attempts[attempt_id] = Attempt(key, model, messages, *self._sampling)
        return attempts


def _needs_seed(model: Model) -> bool:
    """Return whether `model` is an unseeded pipeline with a randomized step."""
    return (
        isinstance(model, Pipeline)
        and model.seed is None
        and any(isinstance(step, Dropout | Sample | Shuffle) for step in walk_steps(model.steps))
    )
