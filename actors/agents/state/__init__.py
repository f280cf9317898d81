"""An agent's `state` in a store: its encoding, and the recording and replay of its changes."""
