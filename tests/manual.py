"""Helpers that extract and run the manual's code blocks."""

import ast
import asyncio
import inspect
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def replace_in_block(block, replacements):
    for old, new in replacements.items():
        block = block.replace(old, new)
    return block


async def run_block(block, module):
    code = compile(block, module.__name__, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if code.co_flags & inspect.CO_COROUTINE:
        await eval(code, vars(module))
    else:  # Synchronous code may block on a server that runs on this event loop.
        await asyncio.to_thread(exec, code, vars(module))
