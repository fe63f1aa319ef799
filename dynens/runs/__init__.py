"""`evaluate`, run directories, sweeps and their comparison."""
