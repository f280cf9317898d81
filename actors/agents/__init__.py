"""Agents: strands that handle many messages, with state, rollback and persistence."""
