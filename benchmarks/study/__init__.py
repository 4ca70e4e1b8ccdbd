"""Many seeds of one spec in each framework, and their records."""
