"""Redirects, TLS and connection reuse."""

import asyncio
import ssl

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from sennit.actors import BadRequest, L, Message, Unavailable
from sennit.adapters import OpenAIChat
from sennit.adapters.testing import FakeProvider, Status
from sennit.runtime import Runtime

API_KEY = "fake-api-key-123456"


async def test_redirect_is_not_followed(create_adapter, call_model):
    async with FakeProvider() as redirect_target:
        redirect = Status(307, headers={"Location": f"{redirect_target.url}/chat/completions"})
        async with FakeProvider(redirect) as provider:
            with pytest.raises(BadRequest, match="redirect"):
                await call_model(create_adapter(provider, api_key=API_KEY))
    assert redirect_target.count == 0


async def test_environment_ca_certificates_are_trusted(call_model, monkeypatch, tmp_path):
    async def handle_request(_):
        return web.json_response({"choices": [{"message": {"content": "Secure"}}]})

    authority, ssl_context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(ssl_context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    server = RawTestServer(handle_request)
    await server.start_server(ssl=ssl_context)
    model = OpenAIChat("m", base_url=str(server.make_url("/v1")))
    try:
        async with Runtime():
            with pytest.raises(Unavailable, match="certificate"):
                await call_model(model)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        async with Runtime():
            assert (await call_model(model)).text == "Secure"
    finally:
        await server.close()


async def test_rejection_before_body_is_sent_does_not_corrupt_next_request(call_model):
    async def reject_request(reader, writer):
        header_block = await reader.readuntil(b"\r\n\r\n")
        header_blocks.append(header_block)
        writer.write(b"HTTP/1.1 103 Early Hints\r\n\r\n")
        writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 3\r\n\r\nbig")
        await reader.read()
        writer.close()
        closed.put_nowait(True)

    header_blocks, closed = [], asyncio.Queue()
    async with await asyncio.start_server(reject_request, "127.0.0.1") as server, Runtime():
        port = server.sockets[0].getsockname()[1]
        model = OpenAIChat("m", base_url=f"http://ada:secret@127.0.0.1:{port}/v1")
        for _ in range(2):
            with pytest.raises(BadRequest, match="413"):
                await L.run(L.assistant, model=model, messages=[Message("user", "x" * 2**25)])
            await closed.get()
    assert [
        b"Authorization: Basic YWRhOnNlY3JldA==" in header_block for header_block in header_blocks
    ] == [True, True]
