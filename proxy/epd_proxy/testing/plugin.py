"""pytest fixtures for the simulated workers."""
