"""Local inference with mistral.rs, which needs no API key and no server."""

from .model import Local

__all__ = ["Local"]
