"""The built-in model and tool middleware: journaling, budgets, approval and events."""
