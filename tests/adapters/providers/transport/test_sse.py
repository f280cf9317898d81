"""Parsing of server-sent events."""

import pytest

from sennit.actors import BrokenReply
from sennit.adapters.testing import FakeProvider, Raw
from tests.adapters.providers.fake_responses import encode_chat_event


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
async def test_unusual_events_parse_identically_at_every_split_offset(
    create_adapter, call_model, newline
):
    multiline_event = b'data: {"choices":\ndata:[{"delta":{"content":"!"}}]}\n\n'
    body = b": hello\n\nevent: ping\n\ndata:\n\ndata: \n\nid: 7\nretry: 1\nodd: field\n"
    body += encode_chat_event("a\u2028b\x85 🧵") + multiline_event + encode_chat_event("", "stop")
    body = body.replace(b"\n", newline)
    splits = [[body[:offset], body[offset:]] for offset in range(1, len(body))]
    splits.append([bytes([byte]) for byte in body])
    async with FakeProvider(*map(Raw, splits)) as provider:
        model = create_adapter(provider)
        texts = {(await call_model(model, chunks=[])).text for _ in splits}
    assert texts == {"a\u2028b\x85 🧵!"}


async def test_large_event_is_parsed_and_oversized_response_raises(create_adapter, call_model):
    large_text, oversized_text = "x" * 2_000_000, "x" * (16 * 2**20 + 1)
    async with FakeProvider(
        Raw(encode_chat_event(large_text, "stop")),
        Raw(encode_chat_event(oversized_text, "stop")),
        oversized_text,
    ) as provider:
        model = create_adapter(provider)
        assert (await call_model(model, large_text, chunks=[])).text == large_text
        for chunks in ([], None):
            with pytest.raises(BrokenReply, match="limit of 16 MiB"):
                await call_model(model, chunks=chunks)


async def test_byte_order_mark_does_not_drop_first_event(create_adapter, call_model):
    body = [b"\xef", b"\xbb\xbf" + encode_chat_event("Not "), encode_chat_event("so", "stop")]
    async with FakeProvider(Raw(body)) as provider:
        assert (await call_model(create_adapter(provider), chunks=[])).text == "Not so"
