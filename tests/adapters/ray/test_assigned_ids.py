"""Unlike a sender's message ID, one that the transport assigns needs no storable result."""

import pytest

from sennit.actors import Agent, L
from sennit.adapters import SQLite
from sennit.runtime import Runtime, SennitError
from sennit.runtime.lowlevel import TRANSPORT_ID_PREFIX


class FunctionProvider(Agent):
    async def get_function(self):
        await L.user("ran")
        return len


async def test_unstorable_result_is_returned_once_and_turn_is_not_repeated(tmp_path):
    async with Runtime(store=SQLite(tmp_path / "agents.db")) as rt:
        ref = rt.get(FunctionProvider, "k")
        assert (
            await ref.with_id(f"{TRANSPORT_ID_PREFIX}1").ask(FunctionProvider.get_function) is len
        )
        with pytest.raises(SennitError, match="has run"):
            await ref.with_id(f"{TRANSPORT_ID_PREFIX}1").ask(FunctionProvider.get_function)
        assert len(await ref.ask(Agent.messages)) == 1
