"""A conversation as an actor."""
