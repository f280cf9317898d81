"""An incremental parser for server-sent events."""

from codecs import BOM_UTF8

from sennit.actors.errors import BrokenReply

from ..errors import AttemptError

MAX_EVENT_SIZE = 16 * 2**20


class EventParser:
    """Extracts the data of each event from chunks that may be split at any byte.

    The `event` field is ignored, because every supported protocol repeats it in the data.
    """

    __slots__ = (
        "_bom_checked",
        "_continuation_lines",
        "_data",
        "_ended_with_cr",
        "_line_fragments",
        "_pending_size",
        "unparsed_lines",
    )

    def __init__(self) -> None:
        self._line_fragments: list[bytes] = []
        self._data = b""
        self._continuation_lines: list[bytes] = []
        """The current event's data lines after the first, which few servers send."""
        self._pending_size = 0
        self._ended_with_cr = self._bom_checked = False
        self.unparsed_lines: list[bytes] = []
        """Lines that are not SSE fields. Some servers send a plain JSON body instead of events."""

    def parse_chunk(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that `chunk` completes."""
        if self._ended_with_cr:
            chunk = chunk.removeprefix(b"\n")
        self._ended_with_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            lines = chunk.splitlines()
            if chunk.endswith((b"\n", b"\r")):
                lines.append(b"")
        else:
            lines = chunk.split(b"\n")

        # Join the fragments of a line only when it ends, to avoid quadratic copying.
        remainder = lines.pop()
        if lines and self._line_fragments:
            lines[0] = b"".join((*self._line_fragments, lines[0]))
            self._line_fragments.clear()
        if lines and not self._bom_checked:
            lines[0], self._bom_checked = lines[0].removeprefix(BOM_UTF8), True
        if remainder:
            self._line_fragments.append(remainder)

        events = []
        data, continuation_lines = self._data, self._continuation_lines
        # This loop runs for every token. A range comparison tests a prefix without a slice or call.
        for line in lines:
            if not line:
                if continuation_lines:
                    data = b"\n".join((data, *continuation_lines))
                    continuation_lines.clear()
                if data:
                    events.append(data)
                    data = b""
            elif b"data:" <= line < b"data;":
                if data:
                    continuation_lines.append(line[5:])
                else:
                    data = line[5:]
            elif not (b"event:" <= line < b"event;" or line.startswith((b":", b"id:", b"retry:"))):
                self.unparsed_lines.append(line)
        self._data = data

        self._pending_size = len(remainder) if events else self._pending_size + len(chunk)
        if self._pending_size > MAX_EVENT_SIZE or (events and len(events[0]) > MAX_EVENT_SIZE):
            message = f"a stream event exceeds the limit of {MAX_EVENT_SIZE >> 20} MiB"
            raise AttemptError(BrokenReply, message)
        return events

    def flush_events(self) -> list[bytes]:
        """Return the final event if no blank line terminated it. Its data may be truncated."""
        self._ended_with_cr = False
        return self.parse_chunk(b"\n\n")
