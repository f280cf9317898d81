"""Errors of the runtime. Stores record them under this module's path, so they must stay here."""

from .util.type_names import stored_as


class SennitError(Exception):
    """The base class of every error that Sennit raises itself."""


class ActorStopped(SennitError):
    """The actor stopped before it replied.

    Attributes:
        begun: Whether the turn had started. If false, the message had no effect.
    """

    def __init__(self, message: str, *, begun: bool = False) -> None:
        super().__init__(message)
        self.begun = begun


class Deadlock(SennitError):
    """Actors wait for each other in a cycle.

    Attributes:
        cycle: The addresses of the actors, in the order in which they wait.
    """

    def __init__(self, message: str, *, cycle: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.cycle = cycle


class Interrupted(SennitError):
    """The turn was cancelled by something other than its asker."""


class Abandoned(Interrupted):
    """The turn was cancelled because no caller awaits its result any longer."""


class StoreError(SennitError):
    """The store is damaged, full or unreachable, or holds a value that does not match its type."""


class LeaseLost(StoreError):
    """Another process has acquired the lease, so this process must not commit."""


class VersionMismatch(StoreError):
    """A stored message needs a method or a tool that this process's code does not have."""


class IdReused(SennitError):
    """The message ID was already used for a different method or different arguments."""


class Diverged(SennitError):
    """A replay does not match its journal, and continuing could repeat a side effect."""


@stored_as("sennit.actors.errors:GaveUp")
class GaveUp(SennitError):
    """A stored turn exceeded its maximum number of attempts, and will not be resumed again."""
