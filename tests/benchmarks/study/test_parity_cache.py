import pytest

from pzbench.backends.pool.workers import open_pool
from pzbench.backends.reference import ReferenceBackend
from pzbench.benchmarks.study import parity_cache, parity_cases
from pzbench.benchmarks.study.parity import check_parity, get_networks_to_check
from pzbench.common.spec_files import load_spec

SMALL = {
    f"{network}.{key}": value
    for network in ("regressor", "classifier")
    for key, value in {"depth": 1, "width": 8, "batch": 8}.items()
}


@pytest.fixture(autouse=True)
def _shorten_parity(monkeypatch):
    monkeypatch.setattr(parity_cases, "LONG_STEPS", 200)
    monkeypatch.setattr(parity_cases, "TRIAL_COUNT", 2)


@pytest.mark.parametrize("spec_name", ["paper", "steady"])
def test_a_reference_model_alone_equals_that_model_in_a_stack(spec_name):
    recipe, schedule = get_networks_to_check(load_spec(spec_name, SMALL), 5)["classifier"]
    suite = parity_cases.ParitySuite(recipe, schedule, (3,))
    case = suite.reference_cases[1]
    stacked_runs = suite.run_cases(ReferenceBackend("cpu"), [case])[case]
    for model_index, job in enumerate(suite.list_reference_jobs(case)):
        for actual, stack in zip(job.run(), stacked_runs, strict=True):
            assert actual.weights[0].tobytes() == stack[model_index].weights[0].tobytes()


def test_the_cache_changes_no_check_and_recovers_from_damage(tmp_path, monkeypatch):
    computed_jobs = []
    run_job = parity_cases.ReferenceJob.run

    def record_job(job, progress):
        computed_jobs.append(job)
        return run_job(job, progress)

    def run_checks(stack_size, **settings):
        computed_jobs.clear()
        spec = load_spec("quick", SMALL | settings)
        with open_pool("numpy", "cpu") as pool:
            cache = parity_cache.ReferenceCache(pool.machine.environment)
            checks = check_parity(pool, spec, 5, {stack_size}, cache).checks
        return [check.model_dump(exclude={"compile_seconds"}) for check in checks]

    monkeypatch.setattr(parity_cases.ReferenceJob, "run", record_job)
    monkeypatch.setattr(parity_cache, "user_cache_path", lambda name: tmp_path)
    expected = run_checks(2)
    assert computed_jobs
    assert (run_checks(2), computed_jobs) == (expected, [])
    assert all(check["passed"] for check in run_checks(1))
    assert computed_jobs == []

    first_file, second_file, *_ = tmp_path.glob("parity/*.npz")
    first_file.write_bytes(first_file.read_bytes()[:-100])
    second_file.write_bytes(b"")
    assert (run_checks(2), len(computed_jobs)) == (expected, 2)

    monkeypatch.setattr(parity_cache, "MAX_CACHE_BYTES", 0)
    assert all(check["passed"] for check in run_checks(1, **{"classifier.beta1": 0.5}))
    assert computed_jobs
    assert not any(tmp_path.glob("parity/*"))
