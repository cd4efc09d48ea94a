"""SOAP's eigendecompositions are reproducible."""


def test_eigenbasis_is_independent_of_the_lapack_thread_count(python):
    script = """
import hashlib, jax, jaxpg, numpy as np, threadpoolctl
optimizer, gradient = jaxpg.soap(0.1), np.random.default_rng(0).random((64, 64), np.float32)
_, state = jax.jit(optimizer.update)(gradient, optimizer.init(gradient))
print(hashlib.sha256(np.asarray(state[0].moments.rows.basis)).hexdigest())
print(min(library["num_threads"] for library in threadpoolctl.threadpool_info()))
"""
    processes = [python("-c", script, OPENBLAS_NUM_THREADS=count) for count in "12"]
    expected, actual = (process.communicate()[0].split() for process in processes)
    assert actual == expected
    assert actual[1] == "1"
