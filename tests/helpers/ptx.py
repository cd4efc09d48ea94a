"""Lowers programs for CUDA without a GPU, and assembles their kernels with NVIDIA's `ptxas`."""

import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax

from jaxpg.compiler.targets.cuda import driver
from jaxpg.compiler.targets.cuda.launch import ITEMS_PER_BLOCK
from jaxpg.compiler.targets.cuda.ptx import compile_ptx


class AssemblerReport(NamedTuple):
    """The resources of one thread, and the CPU time of assembling."""

    register_count: int
    spilled_bytes: int
    stack_bytes: int
    seconds: float


def lower_for_cuda(function, *args):
    """Return the StableHLO text of `function` on `args`."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


@contextmanager
def record_ptx():
    """Yield a dict from the PTX of each kernel that is lowered for CUDA to its launch."""
    launches, register_launch = {}, driver.register_launch

    def record_launch(launch):
        launches[compile_ptx(launch)] = launch
        return register_launch(launch)

    with mock.patch.object(driver, "register_launch", record_launch):
        yield launches


def compile_rollout(problem):
    """Return the PTX and the launch of the rollouts of `problem`, with a thread for each."""
    with record_ptx() as launches:
        lower_for_cuda(
            lambda key: problem.sample(key, problem.policy.init(key), 4096),
            jax.ShapeDtypeStruct((2,), "uint32"),
        )
    (rollout,) = (pair for pair in launches.items() if pair[1].thread_count == ITEMS_PER_BLOCK)
    return rollout


def count_instructions(ptx):
    return ptx.count(";")


def assemble_ptx(ptx, architecture="sm_90"):
    """Assemble `ptx` for `architecture`. It raises if the assembler rejects the kernel."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "kernel.ptx").write_text(ptx)
        command = [find_assembler(), f"-arch={architecture}", "-v", "kernel.ptx"]
        start = os.times().children_user
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    units = "registers", "bytes spill stores", "bytes stack"
    counts = (int(re.findall(rf"(\d+) {unit}", process.stderr)[0]) for unit in units)
    return AssemblerReport(*counts, seconds=os.times().children_user - start)


def find_assembler():
    packages = (package for package in metadata.distributions() if "cuda-nvcc" in package.name)
    files = (file for package in packages for file in package.files or ())
    bundled = next((file.locate() for file in files if file.name == "ptxas"), None)
    return bundled or shutil.which("ptxas") or "ptxas"
