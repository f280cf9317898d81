"""Execution of model calls: combines a protocol with the transport, retries and prompt caching."""
