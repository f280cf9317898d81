"""Detecting wait cycles that span processes, by edge chasing.

A pending request periodically sends a probe along every edge of the wait-for graph. A probe that
returns to its request has found a cycle. A probe passes only through older requests, so only the
newest request of a cycle fails.
"""

from sennit.runtime import Deadlock
from sennit.runtime.lowlevel import Turn, compute_backoff

from .requests import OutboundRequest, RequestTable
from .rpc import Connection

type _Priority = tuple[float, int]
"""The send time and the ID of a request."""
type _Path = tuple[tuple[str, str], ...]
"""The address and the method name of each turn that a probe has visited."""

_MIN_INTERVAL, _MAX_INTERVAL = 0.05, 1.0


def schedule_probe(request: OutboundRequest, probe_count: int = 0) -> None:
    """Probe for a cycle through `request` at increasing intervals, until it finishes."""
    delay = compute_backoff(probe_count, _MIN_INTERVAL, _MAX_INTERVAL)
    loop = request.cell.runtime.loop
    request.probe_timer = loop.call_later(delay, _start_probe, request, probe_count)


def _start_probe(request: OutboundRequest, probe_count: int) -> None:
    _send_probe(request, (), ())
    schedule_probe(request, probe_count + 1)


def _send_probe(request: OutboundRequest, visited: tuple[_Priority, ...], path: _Path) -> None:
    if request.connection is not None and request.cancel_reason is None:
        visited = (*visited, (request.send_time, request.id))
        request.connection.post_frame(_receive_probe, request.id, visited, path)


def _receive_probe(
    connection: Connection, request_id: int, visited: tuple[_Priority, ...], path: _Path
) -> None:
    """Search the local turns that the request waits for. `visited[0]` started the probe."""
    inbound = connection.get_state(RequestTable).inbound
    if request_id not in inbound:
        return
    root = inbound[request_id].turn
    seen: set[Turn] = {root}
    frontier = [(root, path)]
    while frontier:
        turn, path = frontier.pop()
        if isinstance(turn, OutboundRequest):
            priority = turn.send_time, turn.id
            if priority == visited[0]:
                _break_cycle(turn, path)
            elif priority < visited[0] and priority not in visited:
                _send_probe(turn, visited, path)
            continue
        if not turn.is_queued and turn is not root:
            path = (*path, (turn.address, turn.method_name))
        if len(visited) == 1 and (buffer := turn.stream_buffer) and buffer.is_writer_blocked:
            for stream_id, stream in inbound.items():
                if stream.is_paused and stream.turn.task is buffer.reader_task:
                    connection.post_frame(_check_stream_reader, request_id, stream_id, path)
        for blocker in turn.iter_blockers():
            if blocker not in seen and not blocker.is_done:
                seen.add(blocker)
                frontier.append((blocker, path))


def _check_stream_reader(
    connection: Connection, request_id: int, stream_id: int, path: _Path
) -> None:
    """Fail a request that waits for a blocked stream, if its sender is that stream's reader."""
    outbound = connection.get_state(RequestTable).outbound
    request, stream = outbound.get(request_id), outbound.get(stream_id)
    reader = stream.stream_buffer.get_blocking_reader() if stream and stream.stream_buffer else None
    if request and reader and reader is request.sender_task:
        _break_cycle(request, path)


def _break_cycle(request: OutboundRequest, path: _Path) -> None:
    if request.cancel_reason is None:
        turns = [*path[-1:], *path]
        message = (
            f"The turns {' -> '.join(map('.'.join, turns))} wait for each other in a cycle. "
            "Change one ask to a tell, or mark a read-only method @interleaved."
        )
        request.cancel(Deadlock(message, cycle=tuple(address for address, _ in turns)))
