"""The model interface, its middleware and output schemas."""
