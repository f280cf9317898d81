"""Model calls, tool calls and the loop that alternates between them."""
