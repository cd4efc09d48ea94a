"""The driver that all methods share, the built-in methods, and the interface for custom ones."""
