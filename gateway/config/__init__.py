"""The settings of a config file."""
