"""Times of whole studies, and the trials of the check for a slowdown."""

import json
from collections import Counter
from statistics import median
from typing import Any

from pzbench.benchmarks.study.directory import StudyDirectory, get_configuration
from pzbench.benchmarks.timing.timing_file import describe_hardware
from pzbench.benchmarks.verdict.comparison import compare_studies
from pzbench.benchmarks.verdict.timing_samples import sample_runs
from pzbench.benchmarks.verdict.timing_statistics import compare_times
from pzbench.common.report.figures import format_framework_label
from pzbench.common.report.formatting import Table, build_table
from scripts.publish.contributions import NOT_MEASURED, load_timing_files
from scripts.publish.studies import RESULTS_DIRECTORY, load_comparison, load_runs


def build_tables() -> dict[str, Table]:
    return {
        "sweeps": _build_sweep_table(),
        "verdict-times": _build_verdict_time_table(),
        "slowdown-trials": _build_trial_table(),
        "releases": _build_release_table(),
    }


def build_blocks() -> dict[str, str]:
    warnings = [
        f"- In `{name}`, {load}."
        for name, file in load_timing_files().items()
        if (load := file.describe_load())
    ]
    return {"busy-files": "\n".join(warnings)}


def _build_trial_table() -> Table:
    """As `scripts.experiments.check_regression` wrote them."""
    path = RESULTS_DIRECTORY / "regression.json"
    trials = json.loads(path.read_text("utf-8")) if path.exists() else []
    verdicts = "fail", "undecided", "pass"

    def format_row(name: str) -> list[str]:
        counts = Counter(trial[name]["verdict"] for trial in trials)
        ratios = [trial[name]["ratio"] for trial in trials]
        return [
            trials[0]["hardware"],
            name,
            *(f"{counts[verdict]} of {len(trials)}" for verdict in verdicts),
            f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        ]

    return build_table(
        ["hardware", "backend", *verdicts, "time ratio: median (range)"],
        map(format_row, ["unchanged", "slowed"]) if trials else [[NOT_MEASURED]],
        caption="Results of the check for a slowdown of over 10%.",
    )


def _build_release_table() -> Table:
    """results/releases/NAME has the studies `before` and `after`, in one framework."""
    rows = []
    for directory in sorted(RESULTS_DIRECTORY.glob("releases/*/")):
        paths = directory / "before", directory / "after"
        studies = [StudyDirectory(path).read_runs() for path in paths]
        check = compare_times(sample_runs(studies[0]), sample_runs(studies[1]), margin=0.1)
        assert check.interval
        rows.append(
            [
                describe_hardware(studies[0][0].environment),
                *(" ".join(get_configuration(runs[0]).versions[0]) for runs in studies),
                compare_studies(*paths).verdict,
                f"{check.ratio:.2f} ({check.interval[0]:.2f} to {check.interval[1]:.2f})",
                str(check.verdict),
            ]
        )
    header = ["hardware", "before", "after", "metrics", "time ratio (90% interval)", "10% margin"]
    return build_table(header, rows or [[NOT_MEASURED]], caption="Two releases of a framework.")


def load_verdict_times(spec: str) -> list[dict[str, Any]]:
    """As `scripts.experiments.time_verdicts` wrote them."""
    jobs = json.loads((RESULTS_DIRECTORY / "verdict-times.json").read_text("utf-8"))
    return [job for job in jobs if job["spec"] == spec]


def _build_verdict_time_table() -> Table:
    rows = [
        [
            jobs[0]["hardware"],
            spec,
            f"{sum(job['verdict'] == 'equivalent' for job in jobs)} of {len(jobs)}",
            *(f"{statistic([job['seconds'] for job in jobs]):.0f}" for statistic in (median, max)),
            f"{median(job['seconds'] / job['training_seconds'] for job in jobs):.2f}",
        ]
        for spec in ("quick", "steady")
        for jobs in [load_verdict_times(spec)]
    ]
    header = ["hardware", "spec", "runs that end equivalent", "median, s", "slowest, s"]
    header += ["over training time"]
    return build_table(header, rows, caption="All three frameworks through tox, with empty caches.")


def _build_sweep_table() -> Table:
    """The study, and every rerun of it in a directory named study-SOMETHING."""
    rows, has_gpu = [], False
    for directory in sorted(RESULTS_DIRECTORY.glob("studies/study*")):
        comparison = load_comparison(directory.name)
        if comparison.studies[0].id != load_runs("study")[0].study.id:
            raise SystemExit(f"{directory} is not a run of results/specs/study.toml.")
        for backend, group in comparison.groups.items():
            for timing in group.clocks:
                has_gpu |= timing.device == "cuda"
                seconds = timing.compile_seconds + group.parity_compile_seconds
                rows.append(
                    [
                        f"{timing.hardware}, {max(timing.workers)} worker(s)",
                        format_framework_label(backend),
                        load_runs(directory.name, backend)[0].environment.software["pzbench"],
                        str(timing.seeds),
                        f"{timing.sweep_seconds:.1f}",
                        f"{timing.sweep_seconds * timing.seeds / 60:.1f}",
                        f"{seconds:.1f}",
                        f"{timing.peak_host_bytes / 1e9:.2f}",
                    ]
                )
    header = [
        "hardware",
        "framework",
        "pzbench",
        "seeds",
        "per seed, s",
        "in all, min",
        "compiling, s",
        "worker's peak, GB",
    ]
    placeholder_rows = [] if has_gpu else [["any GPU", "all", "", "", NOT_MEASURED]]
    return build_table(
        header,
        rows,
        placeholder_rows,
        caption="Training both networks of the paper's recipe on cosmos.",
    )
