"""Mixtures of agents: lists of steps, each of which supervises concurrent model calls."""
