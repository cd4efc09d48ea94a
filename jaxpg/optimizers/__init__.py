"""Optimisers: an adapter that maximises with optax, SOAP, and the natural and normalised steps."""
