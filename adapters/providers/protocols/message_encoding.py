"""Message encoding that several protocols share: content, tool call IDs and alternating turns."""

import re
import zlib
from functools import cached_property
from itertools import takewhile

import msgspec

from sennit.actors.content.conversation import Conversation
from sennit.actors.content.messages import Image, Message, ToolCall
from sennit.actors.errors import BadRequest
from sennit.actors.models.model import Request

from .json_encoding import JsonObject, encode_json
from .quirks import Quirks

# Anthropic and Gemini reject empty text, and an assistant turn that is first or last.
EMPTY_TEXT_PLACEHOLDER = "(empty)"
_CONTINUE_PROMPT = "Continue."
_TURN_END = b"]},"

_decode_json_object = msgspec.json.Decoder(dict[str, object]).decode


def get_content_parts(message: Message) -> tuple[str | Image, ...]:
    """Return the content of `message` as a tuple, even if it is a single string."""
    return (message.content,) if isinstance(message.content, str) else message.content


def get_provider_data(message: Message, origin: str, quirks: Quirks) -> str | None:
    """Return the JSON in `message.native` if `origin` produced it and `quirks` permit it."""
    native = message.native
    if native is None or native.origin != origin or "no provider data" in quirks:
        return None
    return native.json


def require_text_content(message: Message) -> str:
    """Return the text of `message`, or raise `BadRequest` if it contains an image."""
    if isinstance(message.content, str):
        return message.content
    if message.images:
        raise BadRequest(
            f"This protocol accepts no image with the role {message.role!r}. "
            "Send the image in a user message."
        )
    return message.text


def format_system_as_user_text(message: Message) -> str:
    """Return the text of a system message in tags, for sending with the user role."""
    return f"<system>\n{require_text_content(message)}\n</system>"


def normalize_arguments(call: ToolCall) -> str:
    """Return the arguments as a JSON object, which providers require, wrapping any other text."""
    try:
        _decode_json_object(call.arguments)
    except ValueError, RecursionError:
        return encode_json({"invalid_json": call.arguments}).decode()
    return call.arguments


def normalize_call_id(
    call_id: str | None, prefix: Conversation, quirks: Quirks, id_pattern: re.Pattern[str]
) -> str:
    """Return `call_id` if it is valid, or else a 9-character hash that every provider accepts."""
    if "generated call ids" in quirks:
        call_prefix = find_message_group(prefix).before if prefix.last.role == "tool" else prefix
        call_id = f"{call_id}@{call_prefix.length}"
    elif call_id and id_pattern.fullmatch(call_id):
        return call_id
    return f"c{zlib.crc32(str(call_id).encode()):08x}"


class MessageGroup:
    """Consecutive messages with one role, such as the results of one reply's tool calls."""

    def __init__(self, before: Conversation) -> None:
        self.before = before
        """The conversation that precedes the first message of the group."""

    @cached_property
    def tool_names(self) -> dict[str | None, str]:
        """The tool name of each call in the preceding message, by call ID."""
        calls = self.before.last.tool_calls if self.before.length else ()
        return {call.id: call.name for call in calls}


# Messages are encoded separately, so scanning the group for each one would take quadratic time.
_group_cache: dict[Conversation, MessageGroup] = {}
clear_group_cache = _group_cache.clear
"""Must be called after encoding, so that the cache keeps no conversation alive."""


def find_message_group(prefix: Conversation) -> MessageGroup:
    """Return the group that contains `prefix.last`."""
    role, before = prefix.last.role, prefix.before
    if not before.length or before.last.role != role:
        return MessageGroup(before)
    if (group := _group_cache.get(prefix)) is None:
        members = list(takewhile(lambda member: member.last.role == role, prefix.iter_prefixes()))
        group = MessageGroup(members[-1].before)
        _group_cache.update(dict.fromkeys(members, group))
    return group


def is_system_prompt(prefix: Conversation) -> bool:
    """Return whether `prefix` contains only system messages."""
    return not prefix.length or (
        prefix.last.role == "system" and not find_message_group(prefix).before.length
    )


class AlternatingTurnEncoder:
    """Frames messages for protocols with one system prompt and alternating user and model turns.

    Consecutive messages of one speaker share a turn. So that each message can be encoded
    separately, its fragment starts either with a comma, or by closing the previous turn and
    opening a new one.
    """

    def __init__(
        self, model_role: str, blocks_key: str, text_fields: JsonObject, *, merge_tool_results: bool
    ) -> None:
        """Precompute the delimiters of the turns.

        Args:
            model_role: The protocol's name for the assistant role.
            blocks_key: The key of a turn's array of content blocks.
            text_fields: The fields of a text block, other than `text`.
            merge_tool_results: Whether user text and adjacent tool results may share a turn.
        """
        self._merge_tool_results = merge_tool_results
        self._text_fields = text_fields
        self._user_start = _TURN_END + encode_json({"role": "user", blocks_key: []})[:-2]
        self._model_start = _TURN_END + encode_json({"role": model_role, blocks_key: []})[:-2]
        self._continue_turn = self._user_start + self._encode_text_block(_CONTINUE_PROMPT)

    def frame_message(self, prefix: Conversation, blocks: bytes) -> bytes:
        """Return the fragment of `prefix.last`, given its content `blocks` as a JSON array."""
        before, role = prefix.before, prefix.last.role
        if role == "assistant":
            separator = self._model_start
            if not _ends_in_user_turn(before):
                separator = self._continue_turn + separator
        elif role == "system" and is_system_prompt(prefix):
            separator = b"," if before.length else b""
        else:
            separator = self._get_user_separator(before, role)
        return separator + blocks[1:-1]

    def assemble_fragments(
        self,
        request: Request,
        fragments: list[bytes],
        instruction: str | None,
        system_delimiters: tuple[bytes, bytes],
        turns_start: bytes,
    ) -> list[bytes]:
        """Return the system prompt field, the turns field and the closing brace of a request body.

        Args:
            request: The request being encoded.
            fragments: The result of `frame_message` for each message. This method appends to it.
            instruction: User text to add after the last message.
            system_delimiters: The bytes before and after the blocks of the system prompt.
            turns_start: The bytes before the first turn.
        """
        if instruction:
            separator = self._get_user_separator(request.conversation, "user")
            fragments.append(separator + self._encode_text_block(instruction))
        elif not _ends_in_user_turn(request.conversation):
            fragments.append(self._continue_turn)
        index = next(i for i, fragment in enumerate(fragments) if fragment.startswith(_TURN_END))
        system = [system_delimiters[0], *fragments[:index], system_delimiters[1]] if index else []
        first_turn = fragments[index][len(_TURN_END) :]
        return [*system, turns_start, first_turn, *fragments[index + 1 :], b"]}]}"]

    def _encode_text_block(self, text: str) -> bytes:
        return encode_json({**self._text_fields, "text": text})

    def _get_user_separator(self, before: Conversation, role: str) -> bytes:
        shares_turn = _ends_in_user_turn(before) and (
            self._merge_tool_results or (before.last.role == "tool") == (role == "tool")
        )
        return b"," if shares_turn else self._user_start


def _ends_in_user_turn(conversation: Conversation) -> bool:
    if not conversation.length or (role := conversation.last.role) == "assistant":
        return False
    return role != "system" or not is_system_prompt(conversation)
