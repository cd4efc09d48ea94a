"""The components that an algorithm is declared with, and the kinds that several methods share."""
