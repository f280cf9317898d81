"""Test tools: a scripted model, a fake provider server, a virtual clock and a restart check."""

from .clock import VirtualClockLoop
from .fake_provider.faults import Cut, Raw, Stall, Status
from .fake_provider.request import Received
from .fake_provider.server import FakeProvider
from .restarts import check_restarts
from .scripted import Scripted, ScriptEnded, calls, parallel

__all__ = [
    "Cut",
    "FakeProvider",
    "Raw",
    "Received",
    "ScriptEnded",
    "Scripted",
    "Stall",
    "Status",
    "VirtualClockLoop",
    "calls",
    "check_restarts",
    "parallel",
]
