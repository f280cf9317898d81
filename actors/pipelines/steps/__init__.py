"""The built-in pipeline steps."""
