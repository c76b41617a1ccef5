"""Builds jobs from configs, runs their episodes, and stores the results."""
