"""A TCP proxy on loopback that injects network faults between a store and PostgreSQL."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Fault:
    """Replaces the reply to the next request that contains `trigger`.

    Attributes:
        trigger: Part of a request.
        is_delivered: Whether the server receives and executes the request.
        reply: What the client gets: a closed connection, nothing, or an invalid message.
        causes_outage: Whether the proxy becomes silent for all connections afterwards.
    """

    trigger: bytes
    is_delivered: bool
    reply: Literal["close", "silence", "invalid"]
    causes_outage: bool = False
    has_occurred: asyncio.Event = field(default_factory=asyncio.Event)


class FaultProxy:
    """Forwards to `server_port`. A connection that has had a fault forwards nothing more."""

    def __init__(self, server_port):
        self.server_port = server_port
        self.port = None
        self.faults = []
        self.online_event = asyncio.Event()
        self.online_event.set()
        self.forwards_close = True
        self.server_closed_event = asyncio.Event()
        self._tasks = []

    def inject_fault(self, *args, **kwargs):
        self.faults.append(Fault(*args, **kwargs))
        return self.faults[-1]

    @asynccontextmanager
    async def listen(self):
        def accept_client(reader, writer):
            self._tasks.append(asyncio.create_task(self._serve_client(reader, writer)))
            self._tasks[-1].add_done_callback(lambda _: writer.close())

        server = await asyncio.start_server(accept_client, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        try:
            yield self
        finally:
            server.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await server.wait_closed()

    async def _serve_client(self, client_reader, client_writer):
        await self.online_event.wait()
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self.server_port)
        replies = asyncio.create_task(self._forward_replies(server_reader, client_writer))
        try:
            while request := await client_reader.read(2**16):
                await self.online_event.wait()
                if self.faults and self.faults[0].trigger in request:
                    break
                server_writer.write(request)
            else:
                return
            fault = self.faults.pop(0)
            replies.cancel()
            await asyncio.wait([replies])
            if fault.is_delivered:
                server_writer.write(request)
                await server_reader.read(2**16)
            await self._apply_fault(fault, client_writer)
        finally:
            replies.cancel()
            server_writer.close()

    async def _apply_fault(self, fault, client_writer):
        if fault.causes_outage:
            self.online_event.clear()
        fault.has_occurred.set()
        if fault.reply == "invalid":
            client_writer.write(b"D\0\0\0\x06\0\x09" + b"Z\0\0\0\x05T")  # A truncated row.
        if fault.reply != "close":
            await asyncio.Future()  # The server's session stays open.

    async def _forward_replies(self, server_reader, client_writer):
        with suppress(ConnectionError):
            while reply := await server_reader.read(2**16):
                client_writer.write(reply)
        self.server_closed_event.set()
        if self.forwards_close:
            client_writer.close()
