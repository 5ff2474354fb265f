"""Which workers exist, which are well, and which is next."""
