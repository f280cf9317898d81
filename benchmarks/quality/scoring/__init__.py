"""Scoring replies from 0 to 1 with a rule, a function or a judge."""
