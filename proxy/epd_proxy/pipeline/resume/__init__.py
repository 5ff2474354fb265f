"""Continues a stream on another worker when the first has failed."""
