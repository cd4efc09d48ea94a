"""Types, action spaces, validation, the environment contract, PRNG and jaxpr utilities."""
