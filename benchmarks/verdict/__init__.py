"""From a study's records to its verdict and report."""
