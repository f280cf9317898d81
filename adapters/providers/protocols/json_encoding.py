"""The JSON type and encoder that all protocols use."""

from typing import Any

import msgspec

type JsonObject = dict[str, Any]

encode_json = msgspec.json.Encoder().encode


def encode_raw_json(value: object) -> msgspec.Raw:
    """Encode `value` for embedding in other JSON documents without being encoded again."""
    return msgspec.Raw(encode_json(value))
