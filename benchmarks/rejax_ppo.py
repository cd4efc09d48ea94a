"""`python -m benchmarks.rejax_ppo PYTHON`: time to a good CartPole-v1 policy, against rejax's PPO.

rejax needs an older gymnax, so PYTHON is the interpreter of a separate environment, made with
`pip install rejax==0.1.3 gymnax==0.0.9`. That process stays open, and the two libraries alternate.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import jaxpg
from benchmarks.timing import measure_interleaved, write_report

SEED_COUNT, BUDGET = 10, 50_000
# rejax's own settings for this task. Neither library evaluates while it is timed.
REJAX_SCRIPT = f"""
import sys, jax, rejax
ppo = rejax.PPO.create(
    env="CartPole-v1", num_envs=5, num_steps=100, num_epochs=5, num_minibatches=5,
    learning_rate=0.00075, max_grad_norm=0.5, total_timesteps=100_000, eval_freq=100_000,
    skip_initial_evaluation=True, agent_kwargs={{"activation": "tanh"}},
).replace(eval_callback=lambda *_: ())
keys = jax.random.split(jax.random.PRNGKey(0), {SEED_COUNT})
train = jax.jit(jax.vmap(ppo.train))

def evaluate(state, key):
    return rejax.evaluate.evaluate(ppo.make_act(state), key, ppo.env, ppo.env_params, 20, 500)[1]

for line in sys.stdin:
    if line == "train\\n":
        state, _ = jax.block_until_ready(train(keys))
        print("done", flush=True)
    else:
        print(jax.vmap(evaluate)(state, keys).mean(), flush=True)
"""


def main(python: str) -> None:
    """Time only the training of both libraries, and evaluate the final policies afterwards."""
    algo = jaxpg.default_algorithm(jaxpg.envs.make("CartPole-v1"))
    run = partial(jaxpg.run, algo, SEED_COUNT, steps=BUDGET, progress=False)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([python, "-c", REJAX_SCRIPT], text=True, **pipes) as worker:

        def send_command(command: str) -> str:
            print(command, file=worker.stdin, flush=True)
            return worker.stdout.readline()

        jobs = {"rejax PPO": partial(send_command, "train"), "jaxpg": partial(run, evaluations=0)}
        first_seconds, seconds = measure_interleaved(jobs, 3)
        returns = {
            "rejax PPO": float(send_command("evaluate")),
            "jaxpg": run(evaluations=1).matrix()[BUDGET].mean(),
        }
    rows = [
        {
            "label": name,
            "first call (s)": first_seconds[name],
            "later calls (s)": seconds[name],
            "mean final return": returns[name],
        }
        for name in jobs
    ]
    write_report(Path("runs/rejax"), {"time to a good policy": rows})


if __name__ == "__main__":
    main(sys.argv[1])
