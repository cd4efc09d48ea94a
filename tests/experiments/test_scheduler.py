"""The length of rounds."""

import optax

import jaxpg
from jaxpg.experiments import runner
from jaxpg.experiments.scheduler import TrainingScheduler


def test_first_update_that_exceeds_a_round_is_repeated_only_a_few_times(monkeypatch):
    spans, run_round = [], TrainingScheduler._run_round

    def record_span(scheduler, rows, span):
        spans.append(span)
        run_round(scheduler, rows, span)

    monkeypatch.setattr(runner, "QUIET_ROUND_SECONDS", 0.0)
    monkeypatch.setattr(TrainingScheduler, "_run_round", record_span)
    env = jaxpg.envs.make("LQR-exact", 1000)
    algo = jaxpg.gpomdp(jaxpg.Problem(env, jaxpg.policies.mlp(env, ())), optax.sgd(0.0), 2)
    runs = jaxpg.run(algo, 1, steps=2000, evaluations=0, progress=False)
    assert runs.curves.updates[0] == 1
    assert len(spans) <= 4
