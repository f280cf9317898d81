"""What the world outside the runtimes saw during a run. The invariants are checked against it."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    index: int
    time: float
    kind: str
    subject: str
    value: object

    def __str__(self):
        value = "" if self.value is None else self.value
        return f"{self.time:9.4f} {self.kind} {self.subject} {value}"


class History:
    def __init__(self):
        self.events = []
        self._events_by_subject = defaultdict(list)

    def record_event(self, kind, subject="", value=None):
        event = Event(len(self.events), asyncio.get_running_loop().time(), kind, subject, value)
        self.events.append(event)
        self._events_by_subject[kind, subject].append(event)

    def list_events(self, kind, subject=None):
        if subject is None:
            return [event for event in self.events if event.kind == kind]
        return self._events_by_subject[kind, subject]

    def list_values(self, kind, subject=None):
        return [event.value for event in self.list_events(kind, subject)]

    def format_trace(self):
        return "\n".join(map(str, self.events))
