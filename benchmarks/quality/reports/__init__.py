"""The statistics of an evaluation, and their export as JSON, CSV and HTML."""
