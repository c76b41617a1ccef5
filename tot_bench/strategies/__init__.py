"""Search strategies. Each calls the methods of `Search` and returns the node to submit."""
