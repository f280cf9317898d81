"""A loopback HTTP server that implements the provider protocols and follows a script."""
