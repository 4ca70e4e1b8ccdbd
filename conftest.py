pytest_plugins = ["pzbench.benchmarks.timing.options"]
