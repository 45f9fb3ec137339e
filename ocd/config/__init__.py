"""The config's keys and defaults, its validation and loading, and the two papers' recipes."""

from ocd.config.defaults import default_config

__all__ = ["default_config"]
