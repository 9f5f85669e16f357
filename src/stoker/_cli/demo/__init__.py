"""`stoker demo`: a race of torch's DataLoader against stoker's on an ordinary ImageFolder."""
