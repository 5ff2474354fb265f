"""What clients and operators talk to: HTTP routes, keys, and the processes that serve them."""
