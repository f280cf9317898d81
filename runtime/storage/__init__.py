"""The SQL store: its interface, schema, value encoding and leases."""
