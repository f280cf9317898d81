"""A `Client` for pipeline tests."""


async def fake_client(*, model, messages, temp, max_tokens):
    """Reply with the model name, except that "broken" raises and "empty" returns no text."""
    if model == "broken":
        raise OSError("down")
    return "" if model == "empty" else model, 3, 2
