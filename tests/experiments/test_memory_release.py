"""Algorithms and compiled programs are freed, so that memory use stays bounded."""

import gc
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxpg
from jaxpg.algorithms import training
from jaxpg.core.resources import PROGRAM_CACHE_SIZE
from jaxpg.experiments import preparation, scheduler
from jaxpg.experiments.scheduler import TrainingScheduler

pytestmark = pytest.mark.slow


def make_bandit_gpomdp(batch_size):
    def step(key, state, action):
        return state, 1.0, action, True

    env = jaxpg.Env(lambda key: (0, 1.0), step, 1, jaxpg.Continuous(()))
    policy = jaxpg.policies.gaussian(lambda key: jnp.zeros(()), lambda mean, obs: mean)
    return jaxpg.gpomdp(jaxpg.Problem(env, policy, plan=jaxpg.PLAIN), optax.sgd(0.1), batch_size)


def collect_garbage():
    for _ in range(3):
        gc.collect()


def test_algorithm_is_freed_after_its_eviction_from_the_caches():
    def call_every_entry_point(algo):
        key, problem = jax.random.key(0), algo.problem
        state, _ = jaxpg.train(algo, algo.step(algo.init(key))[0], 8)
        problem.hvp(state.params, problem.sample(key, state.params, 2), state.params)
        jaxpg.run(algo, 1, 4, 1, progress=False).agent().act(1.0)
        return weakref.ref(algo), weakref.ref(problem), weakref.ref(problem.policy)

    references = call_every_entry_point(make_bandit_gpomdp(2))
    assert references[0]() is not None
    for index in range(PROGRAM_CACHE_SIZE):  # These entries evict the algorithm's.
        training._get_train_function(make_bandit_gpomdp(1), index)
        preparation._preparation_cache(index)
        preparation._program_cache(index)
    collect_garbage()
    assert [reference() for reference in references] == [None] * 3


def test_sweep_frees_the_programs_of_each_finished_group(monkeypatch):
    live_caches, live_counts = weakref.WeakSet(), []
    list_compile_jobs = TrainingScheduler.list_compile_jobs

    def count_live_caches(self):
        # No worker runs at this point. `gc.collect` does nothing while another thread collects.
        collect_garbage()
        live_caches.add(self.program_cache)
        live_counts.append(len(live_caches))
        return list_compile_jobs(self)

    monkeypatch.setattr(TrainingScheduler, "list_compile_jobs", count_live_caches)
    monkeypatch.setattr(scheduler, "MAX_CONCURRENT_GROUPS", 1)
    # The programs of a sweep over floats are not cached across calls.
    grid = {"size": [1, 2, 3, 4], "unused": [0.0]}
    jaxpg.sweep(lambda size, unused: make_bandit_gpomdp(size), grid, 1, 4, 0, progress=False)
    assert len(live_counts) == 4 and max(live_counts) <= 2
