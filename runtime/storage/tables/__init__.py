"""SQL transactions, one module for each table."""
