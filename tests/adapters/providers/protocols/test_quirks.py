"""Request modifications that are inferred from a provider's error message."""

from sennit.actors import Message
from sennit.adapters.testing import FakeProvider, Status


async def test_rejected_temperature_is_omitted_from_later_requests(create_adapter, call_model):
    def reject_temperature(request):
        rejection = Status(400, "Unsupported parameter: 'temperature' is not supported here.")
        return rejection if b"temperature" in request.body else "Fine"

    async with FakeProvider(reject_temperature) as provider:
        for protocol in ("openai-chat", "openai-responses", "gemini"):
            initial_count = provider.count
            for _ in range(3):
                await call_model(create_adapter(provider, protocol, retries=0), temp=0.7)
            assert provider.count - initial_count == 4


async def test_token_limit_field_name_is_learned(create_adapter, call_model):
    rejection = Status(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    async with FakeProvider(rejection, "Fine") as provider:
        await call_model(create_adapter(provider), max_tokens=7)
    assert provider.requests[1].json["max_completion_tokens"] == 7


async def test_rejected_late_system_message_becomes_user_text_at_same_index(
    create_adapter, call_model
):
    messages = [Message("system", "First."), "Hello?", Message("system", "Late.")]
    async with FakeProvider(
        Status(500, "System message must be at the beginning."), "Ok"
    ) as provider:
        await call_model(create_adapter(provider, retries=0), *messages)
    assert [message.role for message in provider.requests[0].messages] == [
        "system",
        "user",
        "system",
    ]
    assert provider.requests[1].messages == [
        Message("system", "First."),
        Message("user", "Hello?"),
        Message("user", "<system>\nLate.\n</system>"),
    ]
