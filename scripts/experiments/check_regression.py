"""Count how often `--margin train_seconds=10%` fails an unchanged backend and a 25% slower one.

Run it from the project's root with nothing else running. It takes about 5 minutes on 2 cores:

    python -m scripts.experiments.check_regression

Each trial is appended to results/regression.json, or to the path given, so the command resumes.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pzbench.benchmarks.study.directory import StudyDirectory
from pzbench.benchmarks.timing.timing_file import describe_hardware
from pzbench.common.files import write_bytes
from scripts.experiments.slowed_backend import SLOWDOWN_VARIABLE

TRIAL_COUNT = 10
MARGIN = "train_seconds=10%"
# The baseline runs between the two candidates, so each is its neighbour, as in a user's check.
SLOWDOWNS = {"unchanged": 0.0, "baseline": 0.0, "slowed": 0.25}
# The steady recipe's networks and seed count, with fewer rows and steps.
STUDY_OPTIONS = [
    *("--backend=slowed", "--no-parity", "--spec=quick", "--seeds=10"),
    *("--set=catalog.rows=6000", "--set=regressor.epochs=24", "--set=classifier.epochs=16"),
]


def register_backend(directory: Path) -> None:
    metadata_directory = directory / "slowed_backend-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: slowed_backend\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[pzbench.backends]\nslowed = scripts.experiments.slowed_backend:SlowedBackend\n"
    )


def run_pzbench(
    directory: Path, *arguments: str, slowdown: float = 0.0
) -> subprocess.CompletedProcess[str]:
    """Run the command in `directory`. Exit code 1 is a result, and any other failure stops."""
    search_path = os.pathsep.join([str(directory), str(Path.cwd())])
    process = subprocess.run(
        [sys.executable, "-m", "pzbench", *arguments],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": search_path, SLOWDOWN_VARIABLE: str(slowdown)},
        capture_output=True,
        text=True,
    )
    if process.returncode not in (0, 1) or not process.stdout:
        raise SystemExit(f"pzbench {' '.join(arguments)} failed:\n{process.stderr}")
    return process


def run_trial(directory: Path, reverse: bool) -> dict[str, object]:
    register_backend(directory)
    for name in reversed(SLOWDOWNS) if reverse else SLOWDOWNS:
        run_pzbench(directory, "run", *STUDY_OPTIONS, f"--out={name}", slowdown=SLOWDOWNS[name])
    environment = StudyDirectory(directory / "baseline").read_runs()[0].environment
    trial: dict[str, object] = {"hardware": describe_hardware(environment)}
    for name in "unchanged", "slowed":
        process = run_pzbench(directory, "compare", "baseline", name, "--margin", MARGIN, "--json")
        check = json.loads(process.stdout)["time_pairs"][0]["result"]
        trial[name] = {key: check[key] for key in ("ratio", "interval", "verdict")} | {
            "exit_code": process.returncode
        }
    return trial


def main(output_path: Path) -> None:
    trials = json.loads(output_path.read_bytes()) if output_path.exists() else []
    while len(trials) < TRIAL_COUNT:
        with tempfile.TemporaryDirectory() as directory:
            trials.append(run_trial(Path(directory), reverse=len(trials) % 2 == 1))
        write_bytes(output_path, f"{json.dumps(trials, indent=1)}\n".encode())
        print(len(trials), trials[-1], flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "results/regression.json"))
