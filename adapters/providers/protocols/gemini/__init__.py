"""The Google Gemini protocol."""
