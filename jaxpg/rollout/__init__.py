"""One step of a policy in an environment, and the sampling of episodes and segments from it."""
