"""A request encoder and a response decoder for each provider API. This package performs no I/O."""
