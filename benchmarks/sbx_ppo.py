"""`python -m benchmarks.sbx_ppo PYTHON`: 10 seeds of PPO on HalfCheetah, against SBX's.

PYTHON is the interpreter of a separate environment, made with
`pip install sbx-rl==0.28.0 "gymnasium[mujoco]"`. The libraries run sequentially in new processes,
without evaluation. SBX runs one seed on each core, for `--sbx-steps`. Its time is extrapolated
from those, with its start-up and compilation counted once for each core.
"""

import math
import os
import subprocess
import sys
import time
from pathlib import Path

import tyro

from benchmarks.timing import write_report

SEED_COUNT, BUDGET = 10, 1_000_000
JAXPG_SCRIPT = f"""
import jaxpg
algo = jaxpg.default_algorithm(jaxpg.envs.make("HalfCheetah-v5"), "ppo")
jaxpg.run(algo, {SEED_COUNT}, steps={BUDGET}, evaluations=0, progress=False)
"""
# The settings of `default_algorithm(env, "ppo")`. SBX has one learning rate for both networks.
SBX_SCRIPT = """
import os, sys, time
os.sched_setaffinity(0, [int(sys.argv[1])])
import sbx
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

ppo = sbx.PPO(
    "MlpPolicy", VecNormalize(make_vec_env("HalfCheetah-v5", 16)), learning_rate=3e-4, n_steps=128,
    batch_size=128, n_epochs=10, policy_kwargs={"net_arch": [64, 64], "log_std_init": -0.5},
)
ppo.learn(2 * 2048)
start, warmup_steps = time.perf_counter(), ppo.num_timesteps
ppo.learn(int(sys.argv[2]), reset_num_timesteps=False)
print(time.perf_counter() - start, ppo.num_timesteps - warmup_steps)
"""


def measure_jaxpg() -> float:
    """Return the seconds of the complete experiment, from the start of Python."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", JAXPG_SCRIPT], check=True)
    return time.perf_counter() - start


def extrapolate_sbx(python: str, step_count: int) -> float:
    """Return the seconds of the complete experiment, from `step_count` steps on every core."""
    cores, start = os.sched_getaffinity(0), time.perf_counter()
    commands = [[python, "-c", SBX_SCRIPT, str(core), str(step_count)] for core in cores]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    results = [tuple(map(float, worker.communicate()[0].split()[-2:])) for worker in workers]
    startup_seconds = time.perf_counter() - start - max(seconds for seconds, _ in results)
    step_seconds = sum(seconds / steps for seconds, steps in results) / len(cores)
    return startup_seconds + math.ceil(SEED_COUNT / len(cores)) * BUDGET * step_seconds


def main(python: tyro.conf.Positional[str], sbx_steps: int = 150_000, rounds: int = 2) -> None:
    """Time both libraries alternately, `rounds` times."""
    rows = []
    for index in range(rounds):
        jaxpg_seconds, sbx_seconds = measure_jaxpg(), extrapolate_sbx(python, sbx_steps)
        rows.append(
            {
                "label": f"round {index + 1}",
                "jaxpg (s)": jaxpg_seconds,
                "SBX, extrapolated (s)": sbx_seconds,
                "speed-up": sbx_seconds / jaxpg_seconds,
            }
        )
        write_report(Path("runs/sbx"), {"10 seeds of PPO on HalfCheetah": rows})


if __name__ == "__main__":
    tyro.cli(main)
