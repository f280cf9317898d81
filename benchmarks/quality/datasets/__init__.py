"""Reading items from JSON, JSON Lines, CSV and TSV files."""
