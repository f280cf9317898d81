"""HTTP, server-sent events, timeouts and rate limits."""
