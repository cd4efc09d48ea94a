"""Tracing a compilation group: its identity, its policy, and its programs, new or cached.

All tracing happens here, right after the group is built, since `make_algo` and the variables that
it reads may change later.
"""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpg.algorithms.declaration import Template, create_template
from jaxpg.algorithms.driver import Algorithm
from jaxpg.algorithms.state import State
from jaxpg.analysis.runs import GroupCode
from jaxpg.core.resources import PROGRAM_CACHE_SIZE
from jaxpg.core.types import Params
from jaxpg.experiments.compilation_groups import CompilationGroup
from jaxpg.experiments.frozen_code import freeze_code
from jaxpg.experiments.programs import POINTS_PER_ROUND, EvaluationConfig, ProgramCache, Stages
from jaxpg.experiments.trace_cache import invalidate_traces
from jaxpg.experiments.workers import Workers, get_jax_settings, run_in_threads
from jaxpg.storage import identity, probes
from jaxpg.storage.fingerprint import compute_fingerprint


class GroupRequest(NamedTuple):
    """What a call of `sweep` needs of a compilation group."""

    seed_count: int
    evaluation: EvaluationConfig | None
    params: Params  # the given initial parameters, or None
    needs_probes: bool
    needs_training: bool


class PreparedGroup(NamedTuple):
    """A compilation group that is ready to compile."""

    settings: dict[str, Any]
    hashes: dict[str, str]
    probes: dict[str, np.ndarray]
    code: GroupCode
    program_cache: ProgramCache
    stages: Stages | None  # None unless the request `needs_training`
    floats: dict[str, np.ndarray]  # the first argument of its programs, with a row for each cell
    calls_python: bool  # whether its programs read Python variables while they run


class _Analysis(NamedTuple):
    """What the programs of a compilation group depend on."""

    code: GroupCode
    floats: dict[str, np.ndarray]  # with a row for each cell
    program_key: Hashable  # equal for algorithms that share programs; None if they must not


def prepare_group(group: CompilationGroup, request: GroupRequest) -> PreparedGroup:
    """Trace the code of `group` as it is now. A program is reused only if its trace is equal."""
    # A `make_algo` may store its traced arguments in variables that jitted functions read.
    trace_context: Callable[[], AbstractContextManager]
    trace_context = invalidate_traces if group.floats else nullcontext
    algo, run_count = group.example, len(group.cell_indices) * request.seed_count
    # A template may alias NumPy arrays that are edited later, so it serves only this call.
    get_template = cache(partial(create_template, algo))

    def create_workers(state_shapes: State) -> Workers:
        return Workers.from_algorithm(algo, state_shapes, run_count, POINTS_PER_ROUND)

    def get_build() -> Callable[..., Algorithm]:
        template = get_template() if analysis.program_key is not None else None
        return template.build if template else group.build

    with invalidate_traces():
        settings = identity.describe_algorithm(algo)
        if group.floats:  # `algo` is valid only until `make_algo` is called again.
            state_shapes = _infer_state_shapes(algo)
            workers = create_workers(state_shapes)
            analysis = _Analysis(freeze_code(group, state_shapes), group.floats, None)
        with trace_context():
            hashes, calls_python = compute_fingerprint(group.build, group.floats)
        calls_python |= jax.config.jax_disable_jit  # type: ignore[attr-defined]
        if not group.floats:
            analysis = _analyze_single_cell(group, hashes, calls_python, get_template)
            workers = create_workers(analysis.code.state_shapes)
        program_cache = _get_program_entry(analysis.program_key).setdefault(
            workers, ProgramCache(analysis.code.state_shapes, workers)
        )
        stages = None
        if request.needs_training:
            stages = program_cache.trace_stages(
                get_build, analysis.floats, request.params, request.evaluation, trace_context
            )

    def run_probes() -> dict[str, np.ndarray]:
        with invalidate_traces():
            return probes.run_probes(group.build, group.floats) if request.needs_probes else {}

    lower_jobs: list[Callable] = [program.lower for program in stages or () if program is not None]
    probe_outputs, *_ = run_in_threads([run_probes, *lower_jobs])
    if group.floats:  # Replaces the tracers in the variables that `make_algo` sets.
        group.rebuild()
    return PreparedGroup(
        settings=settings,
        hashes=hashes,
        probes=probe_outputs,
        code=analysis.code,
        program_cache=program_cache,
        stages=stages,
        floats=analysis.floats,
        calls_python=calls_python,
    )


def _analyze_single_cell(
    group: CompilationGroup,
    hashes: dict[str, str],
    calls_python: bool,
    get_template: Callable[[], Template | None],
) -> _Analysis:
    """Analyse a `group` without floats, unless its algorithm had these `hashes` before."""
    algo = group.example
    if calls_python:
        return _Analysis(freeze_code(group, _infer_state_shapes(algo)), {}, None)
    algorithm_key = algo, *hashes.values()
    entry = _preparation_cache(algorithm_key, get_jax_settings())
    if not entry:
        template = get_template()
        program_key = template.structure if template else algorithm_key
        floats = {"floats": template.floats[None]} if template else {}
        # Tracing `init` is slow, and all algorithms with one key have the same shapes.
        caches = list(_get_program_entry(program_key).values())
        state_shapes = caches[0].state_shapes if caches else _infer_state_shapes(algo)
        entry["analysis"] = _Analysis(freeze_code(group, state_shapes), floats, program_key)
    return entry["analysis"]


def _get_program_entry(program_key: Hashable) -> dict[Workers, ProgramCache]:
    """Return the programs that are cached under `program_key`, or a new dict if that is None."""
    return {} if program_key is None else _program_cache(program_key, get_jax_settings())


# Each cache returns one mutable entry for each key, and evicts the least recently used.
@lru_cache(maxsize=PROGRAM_CACHE_SIZE)
def _preparation_cache(*key: Hashable) -> dict[str, _Analysis]:
    return {}


@lru_cache(maxsize=PROGRAM_CACHE_SIZE)
def _program_cache(*key: Hashable) -> dict[Workers, ProgramCache]:
    return {}


def _infer_state_shapes(algo: Algorithm) -> State:
    key_shape = jax.eval_shape(lambda: jax.random.key(0))
    return algo.init.eval_shape(key_shape)  # type: ignore[attr-defined]
