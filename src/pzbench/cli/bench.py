"""The command that times a framework."""

from pathlib import Path
from typing import Annotated, get_args

from typer import Exit, Option

from pzbench.cli import options
from pzbench.common.errors import InputError
from pzbench.common.terminal import log_info


def bench(
    backend: options.Backend,
    out: Annotated[Path, Option(metavar="FILE.json", help="Where to save the results.")],
    device: options.Device = None,
    only: Annotated[
        str | None, Option(metavar="NAMES", help="After parity, only these cases: 'sweep or fit'.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Check parity, run the steady study and time one framework, resuming where it stopped."""
    from pzbench.benchmarks.timing import bench
    from pzbench.benchmarks.timing.timing_file import TimingFile
    from pzbench.common.backend import DeviceChoice
    from pzbench.common.outputs import OutputPolicy

    choices: dict[str, DeviceChoice] = {name: name for name in get_args(DeviceChoice.__value__)}
    if (choice := choices.get(device or "auto")) is None:
        raise InputError(f"There is no device {device!r}. Choose from {', '.join(choices)}.")
    path = bench.run_benchmarks(backend, choice, out, OutputPolicy(overwrite=overwrite), only)
    timing_file = TimingFile.read(path)
    print(bench.summarise_timings(timing_file))
    log_info(f"Wrote {path}")
    raise Exit(int(bool(timing_file.findings.failures)))
