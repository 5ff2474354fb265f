"""`epd-proxy check --live`: whether the workers of a fleet can work together."""
