"""Methods that learn from segments with a critic: PPO, TRPO and NPG."""
