"""The prompts, responses and tool that all subjects and the fake provider share."""

API_KEY = "not-a-real-key"
QUESTION = "Where is order 7, and when should I expect it?"
ANSWER = "Order 7 left our warehouse this morning and should reach you on Thursday."
SYSTEM_PROMPT = "Be brief. " * 1_000
SYNTHESIS_PROMPT = "Combine these responses into one accurate answer."
ORDER_STATUS = "with the courier"
HISTORY_MARKER = "Earlier: "
LAYER_WIDTH = 6
"""The number of parallel calls in each layer of a mixture."""


def make_history(length: int) -> list[dict[str, str]]:
    """Return `length` messages of 500 characters that alternate between user and assistant."""
    return [
        {
            "role": ("user", "assistant")[index % 2],
            "content": f"{HISTORY_MARKER}{index}. {ANSWER * 7}"[:500],
        }
        for index in range(length)
    ]


def make_chunks(chunk_count: int) -> list[str]:
    """Return the text chunks of a streamed response."""
    return [f" word{index}" for index in range(chunk_count)]


def make_user_message(text: str) -> dict[str, str]:
    """Return a user message in the Chat Completions format."""
    return {"role": "user", "content": text}


def make_synthesis_messages(responses: list[str]) -> list[dict[str, str]]:
    """Return the messages that ask a model to combine the previous layer's `responses`."""
    numbered_list = "\n\n".join([f"{number}. {text}" for number, text in enumerate(responses, 1)])
    prompt = f"Responses:\n{numbered_list}\n\nQuery: {QUESTION}"
    return [{"role": "system", "content": SYNTHESIS_PROMPT}, make_user_message(prompt)]


# The name and the docstring are sent as the tool definition, so they are part of the workload.
async def order_status(order_id: int) -> str:
    """Look up an order."""
    return ORDER_STATUS if order_id == 7 else "unknown"
