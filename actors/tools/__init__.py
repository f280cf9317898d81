"""Tools, their schemas and their middleware."""
