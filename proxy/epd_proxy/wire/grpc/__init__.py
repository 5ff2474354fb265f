"""vLLM's gRPC messages. Only gRPC users import this."""
