"""Every message between the training process and a worker."""
