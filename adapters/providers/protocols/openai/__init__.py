"""The OpenAI Chat Completions and Responses protocols."""
