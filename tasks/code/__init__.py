"""Programming tasks, graded by running hidden tests in a sandbox."""
