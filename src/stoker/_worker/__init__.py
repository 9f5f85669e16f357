"""All that runs in a worker: turning a task into a batch."""
