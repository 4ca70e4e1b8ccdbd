"""The file that a timing suite saves: pytest-benchmark's JSON, with a `pzbench` section."""

import math
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import AliasPath, AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from pzbench.backends.pool.machine import Environment
from pzbench.benchmarks.study.parity import Parity
from pzbench.benchmarks.study.records import Run
from pzbench.benchmarks.timing import calibration
from pzbench.common.spec import Spec
from pzbench.common.stored import Name, NonNegativeNumber, VersionedDocument


class SuiteRecord(VersionedDocument):
    """The suite's results other than times."""

    DOCUMENT_TYPE: ClassVar[str] = "timing file"
    REMEDY: ClassVar[str] = "Make it again with `pzbench bench`."

    format_version: int = 2
    parity: list[Parity] = Field(default=[])
    records: list[Run] = Field(default=[])  # of the steady study
    failures: dict[str, str] = Field(default={})  # causes, by test
    pending_cases: list[str] = Field(default=[])  # not yet run when the file was written
    busy_cases: list[str] = Field(default=[])  # timed on a busy machine
    load_warning: str | None = None

    @property
    def parity_failed(self) -> bool:
        """A check that crashed has left no result."""
        crashed = any(name.endswith("_parity") for name in self.failures)
        return crashed or not all(parity.passed for parity in self.parity)


def record_load(document: dict[str, Any]) -> None:
    """Write into pytest-benchmark's `document` what the calibrations of its cases show."""
    info_by_case = {case["name"]: case["extra_info"] for case in document["benchmarks"]}
    document["pzbench"] |= {
        "busy_cases": calibration.find_busy_cases(info_by_case),
        "load_warning": calibration.describe_load(info_by_case),
    }


def describe_hardware(environment: Environment) -> str:
    return environment.gpu or f"{environment.cpu}, {environment.cores} cores"


class Machine(Environment):
    backend: Name
    precision: str

    @classmethod
    def from_environment(cls, backend: str, environment: Environment) -> Self:
        return cls(backend=backend, precision=Spec().precision, **environment.model_dump())

    @property
    def title(self) -> str:
        return describe_hardware(self)

    def describe_differences(self, other: "Machine") -> list[str]:
        first, second = (
            machine.model_dump(exclude={"software"}) | machine.software for machine in (self, other)
        )
        return [
            f"{key} {first.get(key)} against {second.get(key)}"
            for key in first | second
            if first.get(key) != second.get(key)
        ]


class TimingCase(BaseModel):
    name: str
    group: str
    param: str | None
    params: dict[str, Any] | None
    extra_info: dict[str, NonNegativeNumber]
    seconds: NonNegativeNumber = Field(validation_alias=AliasPath("stats", "median"))
    # pytest-benchmark saves these only with --benchmark-save-data or --benchmark-json.
    round_seconds: list[NonNegativeNumber] = Field([], validation_alias=AliasPath("stats", "data"))

    def compute_step_microseconds(self) -> list[float]:
        """Return each round's time per model and step. Empty for a case that times no steps."""
        median = self.extra_info.get("us_per_model_step")
        if not median or not self.seconds:
            return []
        round_seconds = self.round_seconds or [self.seconds]
        if self.family == "alone" and not math.isclose(median, 1e6 * self.seconds):
            # 0.2.0 stored wall-clock times, and a second worker compiled in the first round.
            round_seconds = round_seconds[1:] or round_seconds
        return [median * seconds / self.seconds for seconds in round_seconds]

    @property
    def family(self) -> str:
        """The name without its parameters. Unlike `group`, it is the same in every release."""
        return self.name.removeprefix("test_").removesuffix(f"[{self.param}]").replace("_", " ")

    @property
    def title(self) -> str:
        return f"{self.family}: {self.param}" if self.param else self.family


class TimingFile(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    machine: Machine = Field(validation_alias=AliasPath("machine_info", "pzbench"))
    created_at: AwareDatetime = Field(alias="datetime")
    cases: list[TimingCase] = Field(alias="benchmarks")
    findings: SuiteRecord = Field(default=SuiteRecord(), alias="pzbench")

    @property
    def busy_cases(self) -> list[str]:
        return self.findings.busy_cases

    def describe_load(self) -> str | None:
        """Return a clause for a warning, or None if no case ran on a busy machine."""
        return self.findings.load_warning

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls, content: bytes, path: Path) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise SuiteRecord.make_corruption_error(path, error) from None
