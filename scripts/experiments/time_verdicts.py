"""Time `tox -e torch,tf,jax` from start to verdict, with empty caches each time.

Run it from the project's root with nothing else running, once tox has installed its environments:

    python -m scripts.experiments.time_verdicts .venv/bin/tox

The times go to results/verdict-times.json, and the studies to a new directory in runs.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.verdict.comparison import compare_studies
from pzbench.common.files import create_directory
from pzbench.common.galaxies.downloads import DOWNLOADS

JOBS = [("steady", 0), *(("quick", first_seed) for first_seed in (0, 100, 200))]


def time_job(tox: str, spec: str, first_seed: int, output_directory: Path) -> dict[str, object]:
    options = ["--spec", spec, "--set", f"first_seed={first_seed}", "--out", str(output_directory)]
    with tempfile.TemporaryDirectory() as cache_directory:
        # PyTorch keeps its precompiled headers under TMPDIR, and pzbench the parity reference under
        # XDG_CACHE_HOME. JAX and TensorFlow keep nothing. The catalog's download is not timed.
        environment = os.environ | {
            "TMPDIR": cache_directory,
            "XDG_CACHE_HOME": cache_directory,
            "PZBENCH_DATA": str(DOWNLOADS["cosmos"].fetch().parent),
            "TORCHINDUCTOR_CACHE_DIR": cache_directory,
        }
        start = time.perf_counter()
        subprocess.run([tox, "-e", "torch,tf,jax", "--", *options], env=environment, check=False)
        seconds = time.perf_counter() - start
    runs = StudyDirectory(output_directory).read_runs()
    comparison, machine = compare_studies(output_directory), runs[0].environment
    training_seconds = sum(run.timing.train_seconds / run.timing.workers for run in runs)
    if len(comparison.groups) < 3:
        raise SystemExit(f"Not every framework finished in {output_directory}.")
    return {
        "spec": spec,
        "first_seed": first_seed,
        "seconds": round(seconds, 1),
        "training_seconds": round(training_seconds, 1),
        "verdict": comparison.verdict,
        "hardware": f"{machine.hardware}, {machine.cores} cores",
    }


def main(tox: str) -> None:
    create_directory(Path("runs"))
    directory, timings = Path(tempfile.mkdtemp(prefix="timed-", dir="runs")), []
    for spec, first_seed in JOBS:
        timings.append(time_job(tox, spec, first_seed, directory / f"{spec}-{first_seed}"))
        Path("results/verdict-times.json").write_text(json.dumps(timings, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
