"""Statistics over stored results: summaries, significance tests, accuracy-compute curves and failure diagnosis."""
