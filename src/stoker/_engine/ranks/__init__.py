"""What the ranks' passes over a loader tell each other, through the process group's store."""
