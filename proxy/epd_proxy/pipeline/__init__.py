"""The request path. Start with `driver.py`, which runs the stages in order."""
