"""Classify tickets under a budget. The run resumes after a crash, even if the input has changed.

python examples/batch.py 10000    # uses a simulated model, so no API key is required

The output is labels.csv. Progress is stored in batch.db; delete that file to reset it.
"""

import asyncio
import csv
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

from sennit.actors import BudgetExceeded, L, ModelError, Price, Request
from sennit.adapters import SQLite
from sennit.adapters.testing import Scripted
from sennit.runtime import Runtime

Label = Literal["billing", "delivery", "other"]

TICKET_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000
PROMPT = "Say what the ticket is about.\n" + "Here a real prompt has rules and examples.\n" * 200


def generate_tickets() -> Iterator[tuple[str, str]]:
    """Yield the ID and the text of each ticket lazily, as a file reader would."""
    for index in range(TICKET_COUNT):
        yield f"T{index}", f"Ticket {index} is about {get_args(Label)[index % 3]}"


def simulate_reply(request: Request) -> str:
    """Return the last word of the ticket as its label."""
    return f'{{"value": "{request.conversation.last.text.split()[-1]}"}}'


model = Scripted(simulate_reply, price=Price(input=0.1, output=0.4), delay=0.005, record=False)


async def classify_ticket(text: str) -> Label:
    """Ask the model for the label of the ticket `text`."""
    await L.system(PROMPT)
    await L.user(text)
    # An interrupted call is charged for all of `max_tokens`, so set a tight limit.
    label: Label = await L.assistant(Label, max_tokens=20)
    return label


async def label_ticket(ticket_id: str, text: str) -> tuple[str, str]:
    """Return the CSV row of one ticket, with the label `failed` after a `ModelError`."""
    try:
        # The key makes the stored result independent of the ticket's index in the input.
        return ticket_id, await L.run(classify_ticket(text), model=model, key=f"ticket/{ticket_id}")
    except ModelError as error:  # The next run retries this ticket.
        print(f"{ticket_id}: {error}", file=sys.stderr)
        return ticket_id, "failed"


async def run_batch() -> None:
    """Classify all tickets concurrently and write labels.csv."""
    budget = await L.budget(usd=50)
    label_counts, temporary_path = Counter[str](), Path("labels.csv.part")
    with temporary_path.open("w", newline="") as file:  # Each run overwrites the file.
        tasks = (label_ticket(*ticket) for ticket in generate_tickets())
        async for ticket_id, label in L.each(tasks, limit=64):
            csv.writer(file).writerow([ticket_id, label])
            label_counts[label] += 1
    temporary_path.replace("labels.csv")
    print(dict(sorted(label_counts.items())), f"for a simulated ${budget.spent_usd:.2f}")


async def main() -> None:
    """Run the batch with a persistent store."""
    async with Runtime(store=SQLite("batch.db")):
        await L.run(run_batch, key="tickets")  # The key persists the budget usage across runs.


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except BudgetExceeded as error:
        sys.exit(f"{error} The next run resumes from the progress in batch.db.")
