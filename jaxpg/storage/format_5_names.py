"""The stored names that format 6 replaced, each mapped from format 5 to format 6."""

META_KEYS = {
    "families": "compilation_groups",
    "marks": "evaluation_points",
    "tracers": "trace_versions",
}

GROUP_KEYS = {"params": "params_structure", "state": "state_paths"}

# The start of an array's name, after the index of its compilation group.
ARRAY_PREFIXES = {
    "kept/": "snapshot/",
    "last/": "last_update/",
    "progress/done": "progress/completed",
}

# The keys of probes and of hashes.
COMPONENT_KEYS = {
    "the action space": "action_space",
    "the baseline": "baseline",
    "the correction": "correction",
    "the critic's network": "critic.network",
    "the critic's optimizer": "critic.optimizer",
    "the discount": "discount",
    "the environment's episodes": "environment.episodes",
    "the environment's model": "environment.model",
    "the environment's observations": "environment.observations",
    "the environment's reset": "environment.reset",
    "the environment's returns": "environment.returns",
    "the environment's rewards": "environment.rewards",
    "the environment's step": "environment.step",
    "the gradient_point": "gradient_point",
    "the inner_optimizer (its step size, or its kind)": "inner_optimizer",
    "the method": "method",
    "the method's init": "method.init",
    "the method's sampling": "method.sampling",
    "the method's settings": "method.settings",
    "the method's update": "method.update",
    "the momentum": "momentum",
    "the network or its std": "network",
    "the network's initial parameters": "network.initial_parameters",
    "the optimizer (its step size, or its kind)": "optimizer",
    "the schedule": "schedule",
    "the schedule's memory": "schedule.memory",
}
# The key of a method's scalar was this prefix followed by the `repr` of its name.
SCALAR_KEY_PREFIX = "the method's scalar "

# The fields of jaxpg's classes inside a `State`, by the current name of the class.
STATE_FIELDS = {
    "ActorCriticState": {"streams": "env_state"},
    "VectorEnvState": {
        "cursors": "rollout_state",
        "earned": "episode_return",
        "returns": "last_return",
        "ended": "has_ended",
        "terminated": "has_terminated",
    },
    "RolloutState": {"age": "episode_step", "running": "is_active"},
    "CriticState": {"observations": "observation_statistics", "returns": "return_statistics"},
    "CartpoleState": {"seen_angle": "observed_angle"},
}
