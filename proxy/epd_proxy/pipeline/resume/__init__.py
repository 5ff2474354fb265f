"""Carries a stream on from another worker when its own has failed."""
