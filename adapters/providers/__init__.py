"""Adapters for models that are served over HTTP.

Each layer imports only the layers below it:

1. `models`: the public adapter classes and their options.
2. `client`: one model call, with retries and prompt caching.
3. `transport` (HTTP, timeouts, rate limits) and `protocols` (encoding and decoding, with no I/O).
4. `catalog` (servers, credentials, prices) and `errors` (classification of error responses).
"""
