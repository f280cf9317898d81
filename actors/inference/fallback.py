"""A model that calls the next of several models when one fails."""

from typing import override

from msgspec.structs import replace

from sennit.runtime.lowlevel import log_warning

from ..content.usage import ZERO_USAGE
from ..errors import ModelError
from ..models.model import Model, ModelLike, Reply, Request, TextSink, as_model
from .model_call import TrackingTextSink, call


class Fallback(Model):
    """Calls each model in order until one succeeds. A failure after streamed text is final.

    Args:
        first: The model to call first.
        *others: The models to call after a `ModelError`, in order.
    """

    composite = True

    def __init__(self, first: ModelLike, *others: ModelLike) -> None:
        self.models = tuple(map(as_model, (first, *others)))
        self.name = " | ".join(model.name for model in self.models)

    def get_cache_key_data(self) -> dict[str, object]:
        """Return the settings that affect replies. The keys and their order are stored data."""
        return {"models": self.models}

    @override
    async def complete(self, request: Request, on_text: TextSink | None = None) -> Reply:
        sink = None if on_text is None else TrackingTextSink(on_text)
        failed_usage, remaining_models = ZERO_USAGE, list(self.models)
        while True:
            model = remaining_models.pop(0)
            try:
                reply = await call(model, request, None if sink is None else sink.send)
            except ModelError as error:
                failed_usage += error.usage
                if not remaining_models or (sink is not None and sink.has_sent_text):
                    error.usage = failed_usage
                    raise
                log_warning("falling back", model=model.name, error=repr(error))
            else:
                return replace(reply, usage=failed_usage + reply.usage)
