"""Settings: their schema, and reading them from YAML, flags and the environment."""

from epd_proxy.config.loading import load_config
from epd_proxy.config.schema import Config

__all__ = ["Config", "load_config"]
