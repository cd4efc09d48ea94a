"""The version of jaxpg."""

__version__ = "0.2.0"
