"""A real encoder and decoder, built on Transformers, that speak vLLM's protocol.

This is the only package of the project that needs torch.
"""
