"""A model's quantisation config: what it says of each layer that the tensors do not show."""

from npumat._checkpoint.config.files import Config, read_config
from npumat._checkpoint.config.settings import NO_CONFIG, Settings

__all__ = ["NO_CONFIG", "Config", "Settings", "read_config"]
