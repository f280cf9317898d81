"""An HTTP server that exposes models, pipelines and agents through OpenAI's Chat Completions."""

from .app import listen, make_app
from .limits import Limits

__all__ = ["Limits", "listen", "make_app"]
