"""Five scripts with a loading problem each, and the benchmark that runs them."""
