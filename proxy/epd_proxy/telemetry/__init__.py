"""Metrics, traces, the request log and the status page."""
