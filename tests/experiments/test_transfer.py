"""`compare_with_gymnasium`, and the command that calls it."""

import dataclasses

import jax
import pytest

import jaxpg
from jaxpg import cli


@pytest.mark.slow
def test_transfer_command_reports_agreement(capsys):
    arguments = "transfer InvertedPendulum-v5 --steps=3000 --env-param=gravity=3.0 --no-progress"
    cli.main(arguments.split())
    assert "They agree" in capsys.readouterr().out


@pytest.mark.slow
def test_comparison_detects_different_gravity():
    env = jaxpg.envs.make("InvertedPendulum-v5", gravity=9.81)
    low_gravity_step = jaxpg.envs.make("InvertedPendulum-v5", gravity=3.0).step
    policy = jaxpg.policies.mlp(env, (), std=0.1, output_scale=0.0)
    agent = jaxpg.Agent(policy, policy.init(jax.random.key(0)), jaxpg.check(env).obs)
    mismatched_env = dataclasses.replace(env, step=low_gravity_step)
    assert not jaxpg.compare_with_gymnasium(mismatched_env, agent).agree
