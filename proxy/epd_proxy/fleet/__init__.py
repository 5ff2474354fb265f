"""Which workers exist, which are healthy, and the calls to them."""
