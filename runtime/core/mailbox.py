"""A bounded queue of messages, any of which can be removed in constant time."""

from asyncio import Future, get_running_loop
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Protocol

from ..util.futures import wake_all


class Queueable(Protocol):
    """What a mailbox requires of a message."""

    is_queued: bool

    @property
    def method_name(self) -> str:
        """The name of the handler."""

    def cancel(self) -> None:
        """End the message without running it."""


class Mailbox[M: Queueable]:
    """A FIFO queue. Messages beyond its capacity are kept in order, and their senders wait."""

    __slots__ = ("_by_method", "_capacity", "_overflow", "_queue", "_receivers")

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._queue: OrderedDict[M, None] = OrderedDict()
        # Each value is the future of a sender that waits for capacity.
        self._overflow: OrderedDict[M, Future[None] | None] = OrderedDict()
        self._receivers: list[Future[None]] = []
        # An index of only those methods that `take_message` has been called for.
        self._by_method: dict[str, OrderedDict[M, None]] = {}

    def __len__(self) -> int:
        return len(self._queue) + len(self._overflow)

    def __iter__(self) -> Iterator[M]:
        return chain(self._queue, self._overflow)

    def put(self, message: M, *, at_front: bool = False) -> None:
        """Enqueue a message. With `at_front`, it runs next and the capacity does not apply."""
        message.is_queued = True
        if at_front:
            self._queue[message] = None
            self._queue.move_to_end(message, last=False)
        elif self._overflow or len(self._queue) >= self._capacity:
            self._overflow[message] = None
        else:
            self._queue[message] = None
        if self._by_method and (index := self._by_method.get(message.method_name)) is not None:
            index[message] = None
            wake_all(self._receivers)

    def create_capacity_future(self, message: M) -> Future[None] | None:
        """Return a future that completes when the message is within capacity, or None if it is."""
        if message not in self._overflow:
            return None
        future = self._overflow[message] = get_running_loop().create_future()
        return future

    def is_accepted(self, message: M) -> bool:
        """Return whether the message's sender is not waiting for capacity."""
        return self._overflow.get(message) is None

    def pop_first(self) -> M:
        """Remove and return the next message."""
        self.remove_message(message := next(iter(self._queue)))
        return message

    async def take_message(self, method_name: str) -> M:
        """Remove and return the first message for this method, waiting for one if necessary."""
        if (index := self._by_method.get(method_name)) is None:
            matches = (message for message in self if message.method_name == method_name)
            index = self._by_method[method_name] = OrderedDict.fromkeys(matches)
        while not index:
            self._receivers = [future for future in self._receivers if not future.done()]
            self._receivers.append(arrival := get_running_loop().create_future())
            await arrival
        self.remove_message(message := next(iter(index)))
        return message

    def remove_message(self, message: M) -> None:
        """Remove a message, and admit waiting senders up to the capacity."""
        self._mark_dequeued(message)
        if message in self._queue:
            del self._queue[message]
        elif (future := self._overflow.pop(message)) is not None and not future.done():
            future.set_result(None)
        while self._overflow and len(self._queue) < self._capacity:
            admitted, future = self._overflow.popitem(last=False)
            if future is not None and future.cancelled():
                # Its sender was cancelled, so the message must not be delivered.
                self._mark_dequeued(admitted)
                admitted.cancel()
                continue
            self._queue[admitted] = None
            if future is not None and not future.done():
                future.set_result(None)

    def _mark_dequeued(self, message: M) -> None:
        message.is_queued = False
        if self._by_method and (index := self._by_method.get(message.method_name)):
            del index[message]
