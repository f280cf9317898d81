"""Helpers that know nothing of actors."""
