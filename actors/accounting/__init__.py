"""Usage meters and budgets."""
