"""The stages of a request, and what requests share: admission, retries and reuse."""
