"""Which worker gets a request, which stages it uses, and when it starts. See docs/scheduling.md.

Nothing here does I/O, reads a clock or starts a task. Times are in seconds.
"""
