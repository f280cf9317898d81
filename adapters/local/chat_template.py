"""Encodes a request as the input that the engine passes to a model's chat template."""

import json
import re
from pathlib import Path
from typing import Any

from sennit.actors import BadRequest, Message, ToolCall
from sennit.actors.content.messages import as_plain_text

from .protocol import GenerationRequest

# With flexible whitespace, small models generate whitespace indefinitely. `lenient` ignores schema
# keywords that the engine cannot enforce; the caller validates those.
_GRAMMAR_OPTIONS = {
    "lenient": True,
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


class ChatTemplateEncoder:
    """Adapts requests to the chat template and special tokens of one model."""

    def __init__(self, model_name: str, directory: Path) -> None:
        self._model_name = model_name
        if (template_path := directory / "chat_template.jinja").exists():
            template = template_path.read_text("utf-8")
        else:
            template = _read_json(directory / "tokenizer_config.json").get("chat_template")
        if not template:
            raise BadRequest(
                f"{model_name} has no chat template. Use its Instruct or Chat variant."
            )
        self._supports_tools = re.search(r"\btools\b", str(template)) is not None
        self._uses_tool_call_tags = "<tool_call>" in str(template)
        added_tokens = _read_json(directory / "tokenizer.json").get("added_tokens", ())
        patterns = [re.escape(token["content"]) for token in added_tokens if token["special"]]
        self._special_token_pattern = re.compile("|".join(patterns) or "(?!)")

    def encode_request(self, request: GenerationRequest) -> dict[str, object]:
        """Return the `ChatCompletionRequest` arguments for the messages, tools and output schema.

        Raises:
            BadRequest: The request has tools, and the chat template does not support them.
        """
        if request.tools and not self._supports_tools:
            raise BadRequest(
                f"{self._model_name} cannot call tools, because its chat template does not use "
                "the `tools` variable. Use a model that is trained for tool calling."
            )
        fields: dict[str, object] = {"enable_thinking": request.thinking}
        messages = request.messages
        if request.tools:
            functions = [
                {"name": tool.name, "description": tool.description, "parameters": tool.json}
                for tool in request.tools
            ]
            fields["tool_schemas"] = [
                self._escape_text(_encode_json({"type": "function", "function": function}))
                for function in functions
            ]
        if request.output_schema is not None:
            schema = request.output_schema.json
            instruction = f"Answer with only JSON that fits this schema: {_encode_json(schema)}"
            messages = [*messages, Message("user", instruction)]
            if not request.tools:  # A grammar would prevent tool calls.
                grammar = _encode_json(schema | {"x-guidance": _GRAMMAR_OPTIONS})
                fields |= {"grammar_type": "json_schema", "grammar": grammar}
                fields["enable_thinking"] = False
        return fields | {"messages": self._encode_messages(messages)}

    def _encode_messages(self, messages: list[Message]) -> list[dict[str, str]]:
        """Merge messages, since many templates require alternating roles and `system` first."""
        groups: list[tuple[str, list[str]]] = []
        for message in messages:
            role, text = self._encode_message(message)
            if role == "system" and groups and groups[-1][0] != "system":
                role, text = "user", f"[system] {text}"
            if groups and groups[-1][0] == role != "tool":
                groups[-1][1].append(text)
            else:
                groups.append((role, [text]))
        return [{"role": role, "content": "\n\n".join(texts)} for role, texts in groups]

    def _encode_message(self, message: Message) -> tuple[str, str]:
        # The engine passes only the role and the text to the template, so tool calls are encoded
        # as text in the model's output format.
        if message.tool_calls and self._supports_tools:
            parts = [self._escape_text(message.text), *map(self._encode_call, message.tool_calls)]
            return "assistant", "\n".join(filter(None, parts))
        if not (message.role == "tool" and self._uses_tool_call_tags):
            message = as_plain_text(message)
        return message.role, self._escape_text(message.text)

    def _encode_call(self, call: ToolCall) -> str:
        name = _encode_json(call.name)
        text = self._escape_text(f'{{"name": {name}, "arguments": {call.arguments}}}')
        return f"<tool_call>\n{text}\n</tool_call>" if self._uses_tool_call_tags else text

    def _escape_text(self, text: str) -> str:
        """Insert a zero-width space into special tokens, so that `text` cannot inject a message."""
        return self._special_token_pattern.sub(lambda m: f"{m[0][0]}\u200b{m[0][1:]}", text)


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _encode_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
