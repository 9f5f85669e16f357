"""What comes next: index order, mixing, seeds, position. No processes, no I/O."""
