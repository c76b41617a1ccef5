"""Built-in tasks. Each package holds one task's verifier, grader, prompts, dataset and simulator."""

# A checkout's root is on sys.path, and importing under a second name would duplicate every class.
if __name__ != "tot_bench.tasks":
    raise ImportError(f"Import this package as tot_bench.tasks, not as {__name__}.")
