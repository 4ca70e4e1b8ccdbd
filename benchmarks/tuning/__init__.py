"""The search for a spec's best settings."""
