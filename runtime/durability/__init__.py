"""Keyed actors whose state and accepted messages are in a store."""
