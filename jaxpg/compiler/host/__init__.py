"""The code that runs on the host for every target: the handler that XLA calls, and its JIT."""
