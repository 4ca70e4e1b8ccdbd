"""What studies and surveys share. Nothing here needs a framework."""
