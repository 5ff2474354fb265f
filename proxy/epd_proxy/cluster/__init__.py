"""How a proxy's processes, and its replicas, act as one. See docs/replicas.md.

Each serving process is a member of one bus, and so is each replica's `Control`. No inference
request waits for the bus, and whatever it carries may be lost.
"""
