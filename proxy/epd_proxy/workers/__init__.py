"""A real encoder and decoder on Transformers that speak vLLM's protocol. Only this needs torch."""
