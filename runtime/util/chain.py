"""Composing interceptors and middleware."""

from collections.abc import Callable, Sequence
from functools import partial


def compose_chain[C, R](
    wrappers: Sequence[Callable[..., R]], terminal: Callable[[C], R]
) -> Callable[[C], R]:
    """Return a function that passes its argument through `wrappers` and then to `terminal`.

    Each wrapper is called as `wrapper(argument, call_next=…)`. The first is the outermost.
    """
    for wrapper in reversed(wrappers):
        terminal = partial(wrapper, call_next=terminal)
    return terminal
