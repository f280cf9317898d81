"""The wire protocols that the server implements, with one package for each."""
