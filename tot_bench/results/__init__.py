"""The stored format of a results directory, with its writer and readers."""
