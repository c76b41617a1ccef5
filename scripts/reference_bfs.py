"""Run the paper's own BFS on the puzzles given as arguments. For benchmark.py, in the reference code's venv."""

import sys
from argparse import Namespace

from tot.methods.bfs import solve
from tot.tasks.game24 import Game24Task

settings = Namespace(
    backend="gpt-4",
    temperature=0.7,
    method_generate="propose",
    method_evaluate="value",
    method_select="greedy",
    n_evaluate_sample=3,
    n_select_sample=5,
)
task = Game24Task()
task.data = sys.argv[1:]
for index in range(len(task.data)):
    solve(settings, task, index, to_print=False)
