"""The XLA implementations of the sum over steps, and faster forms of a network's operations."""
