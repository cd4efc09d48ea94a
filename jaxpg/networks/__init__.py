"""Policies, their layers and distributions, and the normalisation of their inputs."""
