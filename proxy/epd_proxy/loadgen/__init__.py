"""The load generator behind `epd-proxy bench`, for any OpenAI-compatible server."""
