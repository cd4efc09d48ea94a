"""Checkpoint directories, their formats, and the identity of the experiment that they hold."""
