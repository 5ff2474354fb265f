"""The folder in which vLLM's shared-storage connector keeps embeddings, and never deletes any."""
