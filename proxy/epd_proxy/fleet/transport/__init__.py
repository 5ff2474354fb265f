"""The only code that opens connections to workers: `http`, and `grpc` for those who use it."""
