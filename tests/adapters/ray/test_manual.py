"""The example in docs/ray.md."""

import sys
import types

import pytest

from sennit.actors import Agent
from sennit.adapters.testing import Scripted

from ...manual import find_code_blocks, replace_in_block, run_block

pytestmark = pytest.mark.ray


async def test_example_program_runs(ray_cluster, postgres_dsn, monkeypatch):
    class Support(Agent):
        model = Scripted("On its way.")

    monkeypatch.setitem(sys.modules, "shop", types.SimpleNamespace(Support=Support))
    [program] = find_code_blocks("ray", "python")
    worker_counts = {"workers=8": "workers=1", "add_workers(4)": "add_workers(1)"}
    addresses = {'ray.init("auto")': "", "postgresql://sennit@db/sennit": postgres_dsn}
    await run_block(
        replace_in_block(program, worker_counts | addresses), module := types.ModuleType("manual")
    )
    assert module.ada.key == "customer-42"
