"""Actors, mailboxes and supervision. This package is independent of language models."""

from .actor import Actor
from .core.handlers import interleaved
from .core.lifecycle import Ended
from .core.observers import OnEvent, observe
from .core.ref import Ref
from .core.stream import Stream
from .core.supervision import Supervision
from .core.timers import Timer
from .core.tree import ActorInfo
from .durability.dead_letters import Page, StoredDeadLetter
from .errors import (
    Abandoned,
    ActorStopped,
    Deadlock,
    Diverged,
    IdReused,
    Interrupted,
    LeaseLost,
    SennitError,
    StoreError,
    VersionMismatch,
)
from .events import (
    ActorEnded,
    ActorRestarted,
    ActorStarted,
    DeadLetter,
    Dropped,
    Event,
    Text,
    TurnEnded,
    TurnFailed,
    TurnStarted,
)
from .runtime import Runtime

__all__ = [
    "Abandoned",
    "Actor",
    "ActorEnded",
    "ActorInfo",
    "ActorRestarted",
    "ActorStarted",
    "ActorStopped",
    "DeadLetter",
    "Deadlock",
    "Diverged",
    "Dropped",
    "Ended",
    "Event",
    "IdReused",
    "Interrupted",
    "LeaseLost",
    "OnEvent",
    "Page",
    "Ref",
    "Runtime",
    "SennitError",
    "StoreError",
    "StoredDeadLetter",
    "Stream",
    "Supervision",
    "Text",
    "Timer",
    "TurnEnded",
    "TurnFailed",
    "TurnStarted",
    "VersionMismatch",
    "interleaved",
    "observe",
]
