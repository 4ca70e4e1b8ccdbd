"""The calibration that detects a busy machine."""

from pzbench.backends.pool.cores import count_allowed_cores
from pzbench.benchmarks.timing.calibration import (
    Calibration,
    calibrate_machine,
    combine_calibrations,
    describe_load,
    find_busy_cases,
)

IDLE = Calibration(0.99, 100)


def test_more_threads_than_cores_are_detected_as_load():
    calibration = calibrate_machine(4 * count_allowed_cores())
    assert find_busy_cases({"case": calibration._asdict()}) == ["case"]


def test_a_case_is_busy_if_either_calibration_beside_it_was():
    info_by_case = {
        "idle": combine_calibrations(IDLE, Calibration(0.95, 90)),
        "shared core": combine_calibrations(IDLE, Calibration(0.6, 90)),
        "throttled": combine_calibrations(Calibration(0.99, 50), IDLE),
        "stored without a calibration": {},
    }
    assert find_busy_cases(info_by_case) == ["shared core", "throttled"]
    assert "busy during 2 of 4 cases" in describe_load(info_by_case)
    assert describe_load({"idle": info_by_case["idle"]}) is None
