"""Python ports of the examples in Liminal's guide to strands."""

import pytest

from sennit.actors import CatchResult, Emitted, L, Message, Tool
from sennit.adapters.testing import Scripted, calls


async def test_child_strand_does_not_modify_parent_conversation():
    def run_child():
        yield from L.user("Child.")
        return (yield from L.messages())

    def main():
        yield from L.user("Parent")
        return (yield from L.strand(run_child)), (yield from L.messages())

    child_messages, parent_messages = await L.run(main)
    assert [message.content for message in child_messages] == ["Parent", "Child."]
    assert [message.content for message in parent_messages] == ["Parent"]


async def test_runes_set_model_append_messages_and_run_inference(echo_model):
    def main():
        assert (yield from L.focus(echo_model)) is echo_model
        yield from L.user("User message here.")
        return (yield from L.assistant())

    assert await L.run(main) == "User message here."


async def test_awaiting_strand_runs_it():
    def main():
        yield from ()
        return "ran"

    assert await L.strand(main) == "ran"


@pytest.mark.parametrize("outcome", [0, ValueError("no")])
async def test_catch_returns_result_or_error(outcome):
    def return_or_raise():
        yield from ()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def main():
        return (yield from L.catch(return_or_raise))

    failed = isinstance(outcome, Exception)
    expected = CatchResult(False, None, outcome) if failed else CatchResult(True, 0, None)
    assert await L.strand(main) == expected


async def test_parallel_strands_have_independent_conversations(echo_model):
    def ask_for_pranks():
        yield from L.system("You're a prankster.")
        yield from L.user("Pranks?")
        return (yield from L.assistant())

    def ask_for_candy():
        yield from L.system("You love sugar!")
        yield from L.user("Candy?")
        return (yield from L.assistant())

    def main():
        yield from L.user("It's halloween night!")
        return (yield from L.all({"trick": ask_for_pranks, "treat": ask_for_candy}))

    assert await L.run(main, model=echo_model) == {
        "trick": "It's halloween night! | You're a prankster. | Pranks?",
        "treat": "It's halloween night! | You love sugar! | Candy?",
    }


async def test_self_reflection():
    model = Scripted(
        lambda request: f'{{"value": {str("lawyer" in request.messages[-1].text).lower()}}}'
    )

    async def fetch_support_messages():
        return {1: "Thanks!", 2: "You will hear\nfrom my lawyer."}

    def review_message(message_id, message):
        yield from L.user(
            """
            Does this merit a human's attention?
            ---
            {message}
            """,
            message=message,
        )
        return {"id": message_id, "escalate": (yield from L.boolean())}

    async def main():
        await L.system("Decide what to escalate.")
        messages = await fetch_support_messages()
        return await L.strand([review_message(*item) for item in messages.items()])

    assert await L.run(main, model=model) == [
        {"id": 1, "escalate": False},
        {"id": 2, "escalate": True},
    ]
    assert model.requests[1].messages[1].text == (
        "Does this merit a human's attention?\n---\nYou will hear\nfrom my lawyer."
    )


async def test_all_definition_forms_are_accepted():
    def main():
        yield from L.user("hi")
        return "g"

    assert await L.run(main) == await L.run(main()) == "g"
    assert await L.run(L.all((main, main()))) == ("g", "g")
    assert await L.run(L.all([main() for _ in range(3)])) == ["g"] * 3
    assert await L.run(L.all({"a": main, "b": main()})) == {"a": "g", "b": "g"}


async def test_tool_emit_and_stream_runes():
    def add_numbers(a: int, b: int) -> int:
        return a + b

    def main():
        assert isinstance((yield from L.tool(add_numbers)), Tool)
        yield from L.emit("halfway")
        yield from L.user("1 + 2?")
        stream, chunks = (yield from L.stream()), []
        while (chunk := (yield from stream.read())) is not None:
            chunks.append(chunk)
        return chunks

    events, model = [], Scripted(calls("add_numbers", a=1, b=2), "It is 3")
    assert await L.run(main, model=model, on_event=events.append) == ["It", " is", " 3"]
    assert [event.value for event in events if isinstance(event, Emitted)] == ["halfway"]


async def test_messages_returns_appended_messages():
    def main():
        yield from L.system("A")
        yield from L.user("B")
        return (yield from L.messages())

    assert await L.run(main) == [Message("system", "A"), Message("user", "B")]


async def test_prompt_chaining():
    def main():
        yield from L.user("Suggest a subtopic.")
        subtopic = yield from L.assistant()
        yield from L.user("Explain {subtopic}.", subtopic=subtopic)
        return {"subtopic": subtopic, "impacts": (yield from L.assistant())}

    model = Scripted("fusion", lambda request: request.messages[-1].text)
    assert await L.run(main, model=model) == {"subtopic": "fusion", "impacts": "Explain fusion."}
