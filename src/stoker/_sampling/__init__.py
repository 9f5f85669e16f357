"""What comes next: the order of indices, mixing, and each rank's share."""
