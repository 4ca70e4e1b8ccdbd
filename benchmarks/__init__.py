"""Studies: many seeds, three frameworks, one verdict."""
