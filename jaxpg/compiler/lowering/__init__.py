"""Translates a jaxpr into the LLVM text of one function, for any `Target`."""
