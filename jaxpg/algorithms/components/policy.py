"""The policy as a component."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp

from jaxpg.algorithms.components.component import Component, is_built_in_type, trace_function
from jaxpg.algorithms.components.lifting import Builder, Lifter
from jaxpg.algorithms.components.probing import ProbeInputs, summarize_tree
from jaxpg.core import contract, symbolic
from jaxpg.core.contract import Shapes
from jaxpg.core.symbolic import make_symbolic_inputs
from jaxpg.core.types import Array, Params, Policy, PyTree


def declare_policy(policy: Policy, shapes: Shapes) -> Component:
    """Return the component of `policy`, whose inputs and outputs have these `shapes`."""

    def probe(inputs: ProbeInputs) -> dict[str, Array]:
        return {
            "network": probe_network(policy, inputs.params, inputs.obs),
            "network.initial_parameters": summarize_tree(inputs.initial_params)[None],
        }

    return Component(
        policy,
        trace=partial(_trace_policy, policy, shapes),
        probe=probe,
        lift=partial(_lift_policy, policy, shapes),
    )


def probe_network(policy: Policy, params: Params, obs: PyTree) -> Array:
    """Summarise each field of the distributions at the observations `[N, ...]`, `[fields, 3]`."""
    distributions = jax.vmap(policy.compute_probe_distribution, (None, 0))(params, obs)
    return jnp.stack([summarize_tree(field) for field in jax.tree.leaves(distributions)])


def _trace_policy(policy: Policy, shapes: Shapes) -> dict[str, PyTree]:
    network: PyTree = symbolic.summarize_function(policy.network)
    if network is None:
        params = make_symbolic_inputs("params", shapes.params)
        obs = make_symbolic_inputs("obs", shapes.obs)
        memory = [make_symbolic_inputs("memory", policy.memory)] if policy.is_recurrent else []
        network = symbolic.call_with_derivatives(policy.network, params, obs, *memory)
    key = make_symbolic_inputs("key", contract.get_key_shape())
    return {
        "network": (network, policy.memory, _trace_distribution(shapes)),
        "network.initial_parameters": trace_function(policy.init, key),
    }


def _trace_distribution(shapes: Shapes) -> list:
    """Call the methods of the distribution's class, unless the class is built in."""
    if is_built_in_type(shapes.distribution):
        return []
    distribution, reference = make_symbolic_inputs("distribution", [shapes.distribution] * 2)
    action, uniforms = make_symbolic_inputs(
        "sample", (shapes.action, jnp.zeros(distribution.uniforms))
    )
    method_arguments = {"log_prob": (action,), "entropy": (), "kl": (reference,), "mode": ()}
    return [distribution.draw(distribution.noise(uniforms))] + [
        symbolic.call_with_derivatives(getattr(type(distribution), name), distribution, *args)
        for name, args in method_arguments.items()
        if hasattr(distribution, name)
    ]


def _lift_policy(policy: Policy, shapes: Shapes, lifter: Lifter) -> Builder:
    # The rebuilt policy stops the gradient of the statistics itself, where that is required.
    step = policy.with_differentiable_statistics().step

    def network(params: Params, obs: PyTree, memory: PyTree = None) -> PyTree:
        distribution, memory = step(params, memory, obs)
        return (distribution, memory) if policy.is_recurrent else distribution

    build_init = lifter.lift_function(policy.init, contract.get_key_shape())
    inputs = shapes.params, shapes.obs, policy.memory
    build_network = lifter.lift_function(network, *inputs)
    lifter.add_derivatives(build_network, *inputs)
    lifter.constant_traces.append(lambda: (policy.memory, _trace_distribution(shapes)))
    lifter.structure += [policy.normalizes, policy.keeps_masks]
    return lambda floats: dataclasses.replace(
        policy, init=build_init(floats), network=build_network(floats)
    )
