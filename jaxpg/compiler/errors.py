"""The exception by which the compiler declines a function."""


class UnsupportedError(Exception):
    """A function has an operation, a dtype or a size that no kernel supports.

    The message is a noun phrase that completes "XLA runs it, because of ...".
    """
