"""What the stored actors of one runtime share."""

from msgspec import Struct, field

from ..storage.leases import LeaseManager
from .isolation import CrashIsolation
from .messages import LocalMessages


class Worker(Struct):
    """A runtime in its role of running stored turns."""

    leases: LeaseManager
    runs_turns: bool
    """False for `Runtime(worker=False)`."""
    local_messages: LocalMessages = field(default_factory=LocalMessages)
    isolation: CrashIsolation = field(default_factory=CrashIsolation)
