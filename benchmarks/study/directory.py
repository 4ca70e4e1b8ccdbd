"""A study's directory, which several processes may write to at once.

study.json                   what is being studied
records/BACKEND-SEED.json    one per finished seed
parity/BACKEND-DEVICE.json   the latest parity check; a further configuration adds its digest
runs.csv                     a row per record, rebuilt from them
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from pzbench.backends.pool.configuration import Configuration, format_configurations
from pzbench.benchmarks.study.parity import Parity
from pzbench.benchmarks.study.records import COUNT_NAMES, Run, Study, Timing
from pzbench.common.errors import InputError
from pzbench.common.files import create_directory, write_bytes
from pzbench.common.metrics.rates import METRICS
from pzbench.common.outputs import (
    OutputPolicy,
    SignatureCheck,
    is_unrecognized_file,
    read_csv_header,
    read_prefix,
)
from pzbench.common.stored import VersionedDocument
from pzbench.common.tables.writers.text import encode_csv
from pzbench.common.terminal import escape_unprintable

_LABELS = "backend", "seed", "device", "status", "timing", "hardware", "float_type", "catalog"
_COLUMNS = {*_LABELS, "study", *METRICS, *Timing.model_fields} - {"sweep_id"}


def get_configuration(record: Run | Parity) -> Configuration:
    return Configuration.from_environment(record.backend, record.environment)


class StudyDirectory:
    def __init__(self, path: Path, pool_configurations: bool = False) -> None:
        """With `pool_configurations`, a backend's new runs may differ from its stored ones."""
        self.path, self.pool_configurations = path, pool_configurations

    def check_outputs(
        self,
        outputs: OutputPolicy,
        backend: str,
        seeds: Iterable[int],
        parity_devices: Iterable[str],
    ) -> None:
        """Apply the rule of `outputs` to every file that a sweep of these seeds may write."""
        records = [self._get_record_path(backend, seed) for seed in seeds]
        records += [self._get_parity_path(backend, device) for device in parity_devices]
        files: dict[Path, SignatureCheck] = dict.fromkeys(
            [self.path / "study.json", *records], _has_record_signature
        )
        outputs.check_directory(self.path, files | {self.path / "runs.csv": _has_runs_header})
        # Records are read before they are written, so one that may be overwritten has to go now.
        for file in records:
            if outputs.overwrite and is_unrecognized_file(file, _has_record_signature):
                file.unlink()

    def list_files(self) -> list[Path]:
        """The study's own files and subdirectories, as far as they exist."""
        names = "study.json", "runs.csv", "records", "parity"
        return [*(self.path / name for name in names), *self._list_json_files("records", "parity")]

    def check_study(self, study: Study, configuration: Configuration | None = None) -> None:
        """Raise if the directory holds another study or configuration."""
        self._require_same_study(study, runs := self.read_runs())
        if configuration:
            self._check_configuration(configuration, runs)

    def register_study(self, study: Study, configuration: Configuration | None = None) -> None:
        """Write study.json, unless `check_study` raises."""
        with self._acquire_lock():
            self.check_study(study, configuration)
            _write_document(self.path / "study.json", study)

    def _require_same_study(self, study: Study, runs: list[Run]) -> None:
        for other in (run.study for run in runs):
            if other.id != study.id:
                raise InputError(
                    f"{self.path} holds another study "
                    f"({'; '.join(other.describe_differences(study))}), and studies are never "
                    "pooled. Choose another `out`."
                )

    def _check_configuration(self, configuration: Configuration, runs: Iterable[Run]) -> None:
        """Raise if `runs` include the backend of `configuration`, but not `configuration`."""
        stored = {get_configuration(run) for run in runs if run.backend == configuration.backend}
        if stored and configuration not in stored and not self.pool_configurations:
            raise InputError(
                f"The {configuration.backend} runs in {self.path} used "
                f"{format_configurations(stored)}, but this command uses {configuration}. Choose "
                "another `out`, which `pzbench compare A B` pairs with this one, or add "
                "`pool_configurations=True` to average both."
            )

    def read_runs(self) -> list[Run]:
        runs: dict[tuple[str, int], Run] = {}
        for file in self._list_json_files("records"):
            run = _read_document(Run, file)
            first_run = next(iter(runs.values()), run)
            if first_run.study.id != run.study.id:
                differences = first_run.study.describe_differences(run.study)
                raise InputError(
                    f"{self.path} mixes studies ({'; '.join(differences)} "
                    f"in {file.name}). Give each its own directory; `compare A B` pairs two."
                )
            if runs.setdefault((run.backend, run.seed), run) is not run:
                raise InputError(f"{file} repeats seed {run.seed} of {run.backend}. Remove a copy.")
        return [runs[key] for key in sorted(runs)]

    def read_parities(self, study_id: str | None = None) -> list[Parity]:
        parities = [_read_document(Parity, file) for file in self._list_json_files("parity")]
        return [parity for parity in parities if study_id in (None, parity.study)]

    def add_parity(self, parity: Parity) -> None:
        """Replace the latest check, unless it is that of another configuration's runs."""
        configuration = get_configuration(parity)
        file = self._get_parity_path(parity.backend, configuration.device)
        digest_file = file.with_stem(f"{file.stem}-{configuration.compute_digest()}")
        with self._acquire_lock():
            other_configurations = set(map(get_configuration, self.read_runs())) - {configuration}
            is_in_use = False
            with suppress(InputError):  # an absent or damaged check is replaced
                is_in_use = get_configuration(_read_document(Parity, file)) in other_configurations
            _write_document(digest_file if is_in_use or digest_file.exists() else file, parity)

    def add_runs(self, new_runs: Iterable[Run]) -> None:
        with self._acquire_lock():
            runs = {(run.backend, run.seed): run for run in self.read_runs()}
            for run in new_runs:
                self._require_same_study(run.study, list(runs.values())[:1])
                self._check_configuration(get_configuration(run), runs.values())
                runs[run.backend, run.seed] = run
                _write_document(self._get_record_path(run.backend, run.seed), run)
            if runs:
                rows = [build_run_row(runs[key]) for key in sorted(runs)]
                column_names = dict.fromkeys(name for row in rows for name in row)
                table = pa.record_batch(
                    {name: [row.get(name) for row in rows] for name in column_names}
                )
                write_bytes(self.path / "runs.csv", encode_csv(table))

    def _list_json_files(self, *subdirectories: str) -> list[Path]:
        return sorted(
            file for name in subdirectories for file in self.path.glob(f"{name}/[!.]*.json")
        )

    def _get_record_path(self, backend: str, seed: int) -> Path:
        return self.path / f"records/{backend}-{seed:04}.json"

    def _get_parity_path(self, backend: str, device: str) -> Path:
        return self.path / f"parity/{backend}-{device}.json"

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        create_directory(self.path)
        try:
            with FileLock(self.path / ".study.lock"):
                yield
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Finished seeds are kept. "
                "Choose a writable directory with free space."
            ) from error


def _read_document[S: VersionedDocument](document_class: type[S], file: Path) -> S:
    if not file.is_file():
        raise document_class.make_corruption_error(
            file, "it is a directory, a device or a broken link"
        )
    try:
        return document_class.parse(file.read_bytes(), file)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Check its permissions.") from error


def _has_record_signature(file: Path) -> bool:
    """By its first keys, so that one cut short counts too; or by all, if it was reformatted."""
    if re.match(rb'\{"format_version":\d+,"(id":"\w{12}"|study":\{|backend":")', read_prefix(file)):
        return True
    keys = json.loads(file.read_bytes()).keys()
    return "format_version" in keys and ("environment" in keys or "split_hash" in keys)


def _has_runs_header(file: Path) -> bool:
    """A study whose seeds all failed has no counts, and 0.2.0 wrote fewer columns."""
    counts = {f"n_{name}" for name in COUNT_NAMES}
    return set(read_csv_header(file)) - counts - {"versions", "matmul_precision"} == _COLUMNS


def _write_document(file: Path, document: VersionedDocument) -> None:
    file.parent.mkdir(exist_ok=True)
    write_bytes(file, f"{document.model_dump_json()}\n".encode())


def build_run_row(run: Run) -> dict[str, object]:
    cells = {
        "backend": run.backend,
        "seed": run.seed,
        "device": run.environment.device,
        "status": f"failed: {run.failure}" if run.failure else "ok",
        **run.metrics,
        **run.timing.model_dump(exclude={"sweep_id"}),
        "timing": run.timing.label,
        "hardware": run.environment.hardware,
        "float_type": run.study.spec.precision,
        "matmul_precision": run.environment.matmul_precision,
        "catalog": run.study.catalog,
        "study": run.study.id,
        "versions": get_configuration(run).format_versions(),
        **{f"n_{name}": count for name, count in run.counts.items()},
    }
    # This file is printed to terminals, and a catalog's name may contain control characters.
    return {
        name: escape_unprintable(cell) if isinstance(cell, str) else cell
        for name, cell in cells.items()
    }
