"""Worker entries that stand for many workers: the addresses of a name, or Kubernetes pods."""
