"""What all speedups share: the hooks, the scope, the watches, the checks and the counts."""
