"""Command-line overrides and Hydra configs, composed into one validated config per job."""
