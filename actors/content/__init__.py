"""Messages, conversations and usage: the immutable values that forks share."""
