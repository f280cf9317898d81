import pytest

from sennit.adapters.testing import Scripted


@pytest.fixture
def echo_model():
    """Return a model that replies with the joined text of all messages in the request."""
    return Scripted(lambda request: " | ".join(message.text for message in request.messages))
