"""A directory resumes only the experiment that it holds, and describes the program that ran."""

import json
import shutil

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxpg
from jaxpg import parts
from jaxpg.core import tracing
from jaxpg.storage import directories, identity
from jaxpg.storage.fingerprint import compute_fingerprint
from tests.helpers.experiments import (
    REWARD_CONFIG,
    make_counting_schedule,
    make_editable_svrpg,
    make_halving_schedule,
    run_one_seed,
)


def make_scaled_correction(scale):
    def estimate(problem, key, count, params, anchor):
        batch = problem.sample(key, params, count)
        gradients = (problem.gradient(point, batch) for point in (params, anchor))
        return parts.Estimate(batch, optax.tree.scale(scale, optax.tree.sub(*gradients)))

    return parts.Correction(estimate, settings={"kind": "scaled"})


def compute_hashes(**edits):
    return compute_fingerprint(lambda: make_editable_svrpg(**edits), ()).hashes


def resume_run(directory, trajectories=20, trust_probes=False, **edits):
    algo = make_editable_svrpg(**edits)
    return run_one_seed(algo, directory, trajectories, trust_probes=trust_probes)


def mock_upgrade(monkeypatch, library):
    versions = identity.get_trace_versions() | {library: "99.0"}
    monkeypatch.setattr(identity, "get_trace_versions", lambda: versions)


@pytest.fixture(scope="module")
def original_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("identity")
    run_one_seed(make_editable_svrpg(), directory)
    return directory


@pytest.fixture
def directory(original_directory, tmp_path):
    return shutil.copytree(original_directory, tmp_path / "moved")


@pytest.mark.parametrize(
    ("component", "original", "edited"),
    [
        ("environment.rewards", {}, {"late_reward": -1.0}),
        ("environment.rewards", {}, {"unreachable_reward": 1e-3}),
        ("action_space", {"action_bound": 1e4}, {"action_bound": 2e4}),
        ("network", {}, {"slope": 2.0}),
        ("baseline", {}, {"baseline": lambda reward, alive: 0.6}),
        ("schedule", {}, {"schedule": make_counting_schedule(20)}),
        ("optimizer", {}, {"optimizer": optax.adam(make_halving_schedule(350))}),
        ("optimizer", {}, {"optimizer": optax.adamw(make_halving_schedule(300))}),
        (
            "optimizer",
            {"optimizer": optax.MultiSteps(optax.sgd(0.1), 64)},
            {"optimizer": optax.MultiSteps(optax.sgd(1.0), 64)},
        ),
        ("momentum", {"momentum": lambda t: t > 5000}, {"momentum": lambda t: t > 6000}),
        (
            "correction",
            {"correction": make_scaled_correction(1.0)},
            {"correction": make_scaled_correction(1.00001)},
        ),
    ],
)
def test_edit_changes_only_the_hash_of_its_component(component, original, edited):
    old_hashes, new_hashes = compute_hashes(**original), compute_hashes(**edited)
    assert [key for key in old_hashes if old_hashes[key] != new_hashes[key]] == [component]


def test_hashes_ignore_the_plan():
    correction = make_scaled_correction(1.0)
    expected = compute_hashes(correction=correction)
    assert compute_hashes(correction=correction, plan=jaxpg.ACCELERATOR) == expected


def test_hashes_ignore_variable_names_and_unused_values():
    def compute_original(x, y):
        return {"sum": jnp.sin(x) - jnp.cos(y)}

    @jax.jit
    def compute_refactored(a, b):
        cosine = jnp.cos(b)
        jax.debug.print("{}", a * 2)
        return {"sum": jnp.sin(a) - cosine}

    expected = tracing.hash_function_results(compute_original, 1.0, 1.0)
    assert tracing.hash_function_results(compute_refactored, 1.0, 1.0) == expected
    assert tracing.hash_function_results(lambda x, y: compute_original(y, x), 1.0, 1.0) != expected


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"optimizer": optax.adam(make_halving_schedule(350))}, "the optimizer .* changed"),
        ({"env_settings": {"cost": {"a": 2}}}, "env.cost was {'a': 1} and is now {'a': 2}"),
        ({"env_settings": {"cost": {"a": 1}, "wind": 3}}, "env.wind was not set"),
    ],
)
def test_resume_rejects_edits_that_no_probe_detects(directory, edits, message):
    with pytest.raises(ValueError, match=message):
        resume_run(directory, **edits)


@pytest.mark.slow
def test_moved_directory_resumes_in_a_new_process_with_another_plan(directory, python):
    script = """
import sys, jaxpg
from tests.helpers.experiments import make_editable_svrpg, run_one_seed
run_one_seed(make_editable_svrpg(plan=jaxpg.PLAIN), sys.argv[1], 40)
"""
    process = python("-c", script, directory, PYTHONHASHSEED="7")
    assert process.wait() == 0, process.communicate()[1]
    assert jaxpg.load(directory).curves.trajectories.tolist() == [0, 20, 40]


@pytest.mark.parametrize("library", ["brax", "jaxpg source", "jax"])
def test_hashes_are_compared_after_any_upgrade(directory, monkeypatch, library):
    mock_upgrade(monkeypatch, library)
    with pytest.raises(ValueError, match="rewards changed") as error:
        resume_run(directory, unreachable_reward=1e-3)
    is_imported = library != "brax"
    assert ("trust_probes=True" in str(error.value)) == is_imported
    resume_run(directory)


def test_trust_probes_requires_an_upgrade_and_equal_probes(directory, monkeypatch):
    with pytest.raises(ValueError, match="rewards changed"):
        resume_run(directory, trust_probes=True, unreachable_reward=1e-3)
    mock_upgrade(monkeypatch, "jax")
    with pytest.raises(ValueError, match="returns changed; the schedule's memory changed"):
        resume_run(directory, 20, True, late_reward=-100.0, schedule=make_counting_schedule(20))
    # This edit simulates an upgrade that traces the same code to other operations.
    resume_run(directory, 40, trust_probes=True, unreachable_reward=1e-3)
    with pytest.raises(ValueError, match="rewards changed"):
        resume_run(directory, 40, trust_probes=True)


def test_hashes_of_format_4_are_ignored_until_the_next_save(directory):
    path = directories.list_checkpoints(directory)[-1] / "meta.json"
    meta = json.loads(path.read_text())
    meta["trace_versions"]["jaxpg source"] = "an earlier release"
    # Format 4 has "families". The migration leaves the other names of format 6 as they are.
    meta["families"] = meta.pop("compilation_groups")
    path.write_text(json.dumps(meta | {"format": 4}))
    resume_run(directory, 40, unreachable_reward=1e-3)
    with pytest.raises(ValueError, match="rewards changed"):
        resume_run(directory, 40)


def test_changed_global_is_traced_again_for_a_directory(tmp_path, monkeypatch):
    algo = make_editable_svrpg(late_reward=0.0)
    expected = pytest.approx(100 * run_one_seed(algo, None).curves["return"][0])
    monkeypatch.setitem(REWARD_CONFIG, "scale", 100.0)
    assert run_one_seed(algo, tmp_path).curves["return"][0] == expected
    assert resume_run(tmp_path, late_reward=0.0).curves["return"][0] == expected
    monkeypatch.setitem(REWARD_CONFIG, "scale", 1.0)
    with pytest.raises(ValueError, match="rewards changed"):
        run_one_seed(algo, tmp_path)
