"""Runs computations as native kernels or in XLA, without knowing what they compute.

Higher layers hold a `backend.Backend`, which offers three primitives:

- `trajectory_scan`: a scan for each trajectory.
- `step_sum`: a map and a sum over stored steps.
- `minibatch_scan`: a scan over minibatches.

Each has a kernel and an XLA implementation. `dispatch` chooses between them and records why. No
other layer reads a `plan.Plan` or catches `UnsupportedError`.
"""
