"""The URL, environment variables and defaults of each known server."""

from msgspec import Struct


class Server(Struct, frozen=True):
    """A hosted provider or a local inference server."""

    name: str
    url: str = ""
    url_variable: str = ""
    key_variables: tuple[str, ...] = ()
    pricing_id: str | None = None
    """The provider ID in genai-prices."""
    is_local: bool = False
    """Whether it normally runs on localhost and requires no API key."""
    concurrency: int | None = None
    """The default limit, for a server that queues excess requests instead of rejecting them."""


def _define_hosted_server(name: str, url: str) -> Server:
    prefix = name.upper()
    return Server(name, url, f"{prefix}_BASE_URL", (f"{prefix}_API_KEY",), name)


def _define_local_server(name: str, port: int, concurrency: int | None = None) -> Server:
    prefix = name.upper().replace(".", "_")
    url = f"http://localhost:{port}/v1"
    return Server(name, url, f"{prefix}_BASE_URL", (f"{prefix}_API_KEY",), None, True, concurrency)


UNKNOWN = Server("")
OPENAI = _define_hosted_server("openai", "https://api.openai.com/v1")
ANTHROPIC = Server(
    "anthropic",
    "https://api.anthropic.com",
    "ANTHROPIC_BASE_URL",
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "anthropic",
)
GEMINI = Server(
    "gemini",
    "https://generativelanguage.googleapis.com",
    "GOOGLE_GEMINI_BASE_URL",
    ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "google",
)
AZURE = Server("azure", "", "AZURE_OPENAI_ENDPOINT", ("AZURE_OPENAI_API_KEY",))

OPENAI_COMPATIBLE_SERVERS = {
    server.name: server
    for server in (
        AZURE,
        _define_hosted_server("deepseek", "https://api.deepseek.com"),
        _define_hosted_server("groq", "https://api.groq.com/openai/v1"),
        _define_hosted_server("mistral", "https://api.mistral.ai/v1"),
        _define_hosted_server("openrouter", "https://openrouter.ai/api/v1"),
        _define_hosted_server("together", "https://api.together.xyz/v1"),
        _define_local_server("llama.cpp", 9931, concurrency=16),
        _define_local_server("ollama", 11434, concurrency=16),
        _define_local_server("vllm", 8000),
    )
}
"""Third-party servers that implement OpenAI Chat Completions, by name."""

SERVERS = {
    server.name: server for server in (OPENAI, ANTHROPIC, GEMINI)
} | OPENAI_COMPATIBLE_SERVERS
