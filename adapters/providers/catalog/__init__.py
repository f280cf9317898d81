"""Known servers, their credentials and their prices."""
