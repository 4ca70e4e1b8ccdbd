"""The timing file of a running `pzbench bench`: resumed at the start, rewritten after each case."""

import json
import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from pzbench.benchmarks.timing.timing_file import Machine, TimingFile, record_load
from pzbench.common.errors import InputError
from pzbench.common.files import write_bytes
from pzbench.common.terminal import log_info

type Document = dict[str, Any]  # pytest-benchmark's JSON


class Checkpoint:
    """A file from the same hardware and versions keeps each case until that case is run again.

    Attributes:
        path: Where the results are. It changes if another program saves a file there.
        finished_cases: The cases of an unfinished file that need not run again.
    """

    def __init__(self, path: Path, machine: Machine, overwrite: bool) -> None:
        self.path = path
        self.finished_cases: list[str] = []
        self._expected_content = _read_content(path)
        self._previous: Document | None = None
        if self._expected_content and not overwrite:
            self._resume(self._expected_content, machine)

    def _resume(self, content: bytes, machine: Machine) -> None:
        timing_file = TimingFile.parse(content, self.path)
        findings = timing_file.findings
        if findings.parity_failed:
            return
        if differences := timing_file.machine.describe_differences(machine):
            raise InputError(
                f"{self.path} is a run with other hardware or software "
                f"({'; '.join(differences)}), so it cannot be continued here. Choose another "
                "--out, or replace it with --overwrite."
            )
        self._previous = json.loads(content)
        if findings.pending_cases:
            unfinished = {*findings.pending_cases, *findings.failures}
            self.finished_cases = [
                case.name for case in timing_file.cases if case.name not in unfinished
            ]
            log_info(f"Resuming {self.path}: {len(self.finished_cases)} case(s) are finished")

    def save(self, document: Document, attempted_cases: list[str]) -> None:
        """Write `document`, which has this run's `attempted_cases`, with the earlier cases."""
        if self._previous:
            document = _merge_documents(self._previous, document, set(attempted_cases))
            record_load(document)
        if _read_content(self.path) not in (None, self._expected_content):
            taken_path, self.path = self.path, _find_unused_path(self.path)
            log_info(f"Another program has written {taken_path}, so the results go to {self.path}")
        content = json.dumps(document, indent=4).encode()
        write_bytes(self.path, content)
        self._expected_content = content


def _merge_documents(previous: Document, current: Document, attempted: set[str]) -> Document:
    previous_findings, current_findings = previous.get("pzbench", {}), current["pzbench"]
    kept_cases = [case for case in previous["benchmarks"] if case["name"] not in attempted]
    kept_failures = {
        name: cause
        for name, cause in previous_findings.get("failures", {}).items()
        if name not in attempted
    }
    kept_pending = [
        name for name in previous_findings.get("pending_cases", []) if name not in attempted
    ]
    parity_by_study = {
        check["study"]: check
        for check in previous_findings.get("parity", []) + current_findings["parity"]
    }
    findings = current_findings | {
        "parity": list(parity_by_study.values()),
        "records": current_findings["records"] or previous_findings.get("records", []),
        "failures": kept_failures | current_findings["failures"],
        "pending_cases": list(dict.fromkeys(current_findings["pending_cases"] + kept_pending)),
    }
    return current | {"benchmarks": kept_cases + current["benchmarks"], "pzbench": findings}


def _read_content(path: Path) -> bytes | None:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return None


def _find_unused_path(path: Path) -> Path:
    candidates = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))
