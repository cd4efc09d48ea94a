"""Synchronisation with a subprocess."""

import time

POLL_SECONDS = 0.001


def wait_until(condition, process):
    """Block until `condition()` is true. Fail with the output of `process` if it exits first."""
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(POLL_SECONDS)
