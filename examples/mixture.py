"""Run a mixture of agents and print the duration and token usage of each step.

python examples/mixture.py                 # a small local model
python examples/mixture.py ollama:qwen3
"""

import asyncio
import sys

from sennit.actors import Aggregate, Propose, run
from sennit.adapters import Models

MODEL = sys.argv[1] if len(sys.argv) > 1 else "local:HuggingFaceTB/SmolLM2-135M-Instruct"


async def main() -> None:
    """Run the pipeline and print its answer and step statistics."""
    steps = [Propose([MODEL] * 3, max_tokens=100), Aggregate(MODEL, max_tokens=200)]
    answer, history = await run(steps, "Why is the sky blue?", Models())
    print(answer)
    for record in history:
        token_count = sum(call["in_tokens"] + call["out_tokens"] for call in record["llm_calls"])
        print(f"{record['step']}: {record['step_time']:.1f} s, {token_count} tokens")


if __name__ == "__main__":
    asyncio.run(main())
