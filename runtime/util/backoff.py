"""Exponential backoff, for every retry and poll in Sennit."""

from random import SystemRandom

_MAX_DOUBLINGS = 64
# Not the module's generator, whose sequence a program may have seeded.
_random = SystemRandom()


def compute_backoff(attempt: int, initial: float, maximum: float, *, jitter: float = 0.0) -> float:
    """Return the delay that follows an attempt.

    Args:
        attempt: The number of earlier delays, so 0 for the first.
        initial: The first delay. Each later one is twice as long.
        maximum: The upper bound of the delay.
        jitter: The largest fraction of the delay, from 0 to 1, to subtract at random.
    """
    delay = min(initial * 2.0 ** min(attempt, _MAX_DOUBLINGS), maximum)
    return delay * (1 - jitter * _random.random()) if jitter else delay
