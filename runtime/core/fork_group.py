"""Forks: child actors that run one turn and then stop."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec import field

from .cell import Cell, Host
from .deadlock import Wait
from .handlers import INTERNAL_METHOD_PREFIX, BaseActor, Handler
from .turn import (
    Extensible,
    Relation,
    Turn,
    cancel_turns,
    get_current_turn,
    require_current_turn,
)

CONCURRENT_TURN_NAME = INTERNAL_METHOD_PREFIX + "concurrent"
"""The method name in the events of a turn that `start_concurrent_turn` started."""

_NO_KEYWORDS: dict[str, Any] = {}


def start_fork(runtime: Host, actor: BaseActor, method: Callable[..., Any], *args: Any) -> Turn:
    """Run one turn on a new actor, which is a child of the current actor if there is one."""
    sender = get_current_turn()
    parent = sender.cell if sender is not None and sender.cell.runtime is runtime else runtime.root
    return _start_fork(parent, actor, method, args, sender, "fork")


def _start_fork(
    parent: Cell[Any],
    actor: BaseActor,
    method: Callable[..., Any],
    args: tuple[Any, ...],
    sender: Turn | None,
    relation: Relation,
) -> Turn:
    parent.runtime.check_open(sender)
    cell = parent.create_child(actor)
    turn = cell.create_turn(cell.handlers[method], args, _NO_KEYWORDS, sender, relation)
    turn.stops_actor = True
    return cell.schedule_turn(turn)


class ForkGroup(Extensible, eq=False):
    """Forks of one turn, collected in the order in which they finish. None outlives that turn."""

    owner: Turn = field(default_factory=require_current_turn)
    needs_any: bool = False
    """The owner can continue once any fork ends, so one blocked fork is not a deadlock."""
    running: dict[Turn, None] = field(default_factory=dict)
    _finished: deque[Turn] = field(default_factory=deque)
    _wait: Wait[Turn] = field(default_factory=lambda: Wait((), owns_turns=True))

    def __post_init__(self) -> None:
        self.extensions = self.owner.derive_extensions("group")
        self._wait.turns, self._wait.needs_any = self.running, self.needs_any

    def __len__(self) -> int:
        """Return the number of forks that `wait_for_next` has not returned yet."""
        return len(self.running) + len(self._finished)

    def start_fork(
        self, actor: BaseActor, method: Callable[..., Any], *args: Any, index: int | None = None
    ) -> Turn:
        """Start a fork. `index` identifies it even if a replay starts forks in another order."""
        turn = _start_fork(self.owner.cell, actor, method, args, self.owner, "group")
        return self._add_turn(turn, index)

    def start_concurrent_turn(self, function: Callable[[], Coroutine[Any, Any, Any]]) -> Turn:
        """Run `function` as a turn of the owner's actor, concurrently with the owner."""
        cell, handler = self.owner.cell, Handler(CONCURRENT_TURN_NAME, lambda _actor: function())
        cell.run_concurrent_turn(turn := cell.create_turn(handler, (), {}, self.owner, "group"))
        return self._add_turn(turn, None)

    async def wait_for_next(self) -> Turn:
        """Return the next fork that ends."""
        while not self._finished:
            await self._create_wakeup_future()
        return self._finished.popleft()

    async def wait_for_next_before(self, deadline: float) -> Turn | None:
        """Return the next fork that ends, or None if the loop's clock reaches `deadline` first."""
        if not self._finished:
            timer = self.owner.cell.runtime.loop.call_at(deadline, self._wake_owner)
            try:
                await self._create_wakeup_future()
            finally:
                timer.cancel()
        return self._finished.popleft() if self._finished else None

    async def aclose(self) -> None:
        """Cancel the forks that are still running, and wait for their cleanup."""
        if self.running:
            await cancel_turns(self.running)

    def _add_turn(self, turn: Turn, index: int | None) -> Turn:
        if not self.running:
            self.owner.ensure_waits().add(self._wait)
        turn.on_done = self._collect_turn
        turn.extensions = self.derive_extensions("fork", index)
        self.running[turn] = None
        return turn

    def _collect_turn(self, turn: Turn) -> None:
        turn.on_done = None
        del self.running[turn]
        self._finished.append(turn)
        if not self.running and self.owner.waits:
            self.owner.waits.discard(self._wait)
        self._wake_owner()

    def _create_wakeup_future(self) -> asyncio.Future[None]:
        self._wait.task = asyncio.current_task()
        self._wait.future = self.owner.cell.runtime.loop.create_future()
        return self._wait.future

    def _wake_owner(self) -> None:
        if (future := self._wait.future) is not None and not future.done():
            future.set_result(None)
