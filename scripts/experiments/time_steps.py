"""Time a training step of one of the paper's networks against a peer's, in alternating runs.

Run it from the project's root with nothing else running:

    python -m scripts.experiments.time_steps --models 16 -- python peer.py --models 16

The peer must train the same network and number of models, and end its output with a JSON line that
has `us_per_model_step`. Each side uses the cores as it would by default, and excludes compilation.
The result is one JSON line, with the median over rounds of the peer's time divided by pzbench's.
"""

import argparse
import json
import math
import subprocess
import time
from dataclasses import replace
from functools import partial
from statistics import median

from pzbench.backends.pool.base import Pool
from pzbench.backends.pool.machine import choose_stack_size, estimate_model_bytes
from pzbench.backends.pool.workers import open_pool
from pzbench.benchmarks.timing.timed_jobs import train_stack
from pzbench.common.backend import Recipe
from pzbench.common.methods.registry import build_training_configs
from pzbench.common.spec_files import load_spec

BAND_COUNT = 5


def time_sweep(pool: Pool, recipe: Recipe, model_count: int, step_count: int) -> float:
    """Return the wall-clock microseconds per model and step, over all the pool's workers."""
    job = partial(train_stack, pool.backend_loader, recipe, step_count)
    start_time = time.perf_counter()
    pool.run_jobs("", [job] * math.ceil(model_count / recipe.stack))
    return (time.perf_counter() - start_time) / model_count / step_count * 1e6


def time_peer(command: list[str]) -> float:
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(json.loads(output.splitlines()[-1])["us_per_model_step"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="jax")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--network", choices=["regressor", "classifier"], default="classifier")
    parser.add_argument("--models", type=int, default=16)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("peer_command", nargs="+")
    options = parser.parse_args()

    recipe, _ = build_training_configs(load_spec("paper"), BAND_COUNT)[options.network]
    with open_pool(options.backend, options.device, model_count=options.models) as pool:
        worker_count = pool.resize(options.models)
        model_bytes = estimate_model_bytes(recipe, recipe.block_steps * recipe.batch)
        stack_size = choose_stack_size(pool.machine, options.models, worker_count, model_bytes)
        time_own = partial(
            time_sweep, pool, replace(recipe, stack=stack_size), options.models, options.steps
        )
        time_own()  # compiles the loop in every worker
        rounds = [(time_own(), time_peer(options.peer_command)) for _ in range(options.rounds)]
    own_times, peer_times = zip(*rounds, strict=True)
    speedups = [peer_time / own_time for own_time, peer_time in rounds]
    result = {
        "hardware": pool.machine.environment.hardware,
        "network": options.network,
        "models": options.models,
        "workers": worker_count,
        "stack": stack_size,
        "us_per_model_step": round(median(own_times), 1),
        "peer_us_per_model_step": round(median(peer_times), 1),
        "speedup": round(median(speedups), 2),
        "speedup_by_round": [round(speedup, 2) for speedup in speedups],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
