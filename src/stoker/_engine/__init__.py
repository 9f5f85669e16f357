"""Who does the work: scheduler, pool, worker loop, start-up, supervision."""
