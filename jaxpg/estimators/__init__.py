"""Gradients and Hessian products from sampled trajectories, with baselines and a critic."""
