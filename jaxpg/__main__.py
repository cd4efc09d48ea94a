"""`python -m jaxpg`."""

from jaxpg.cli import main

main()
