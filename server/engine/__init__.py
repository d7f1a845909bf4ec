"""Token ids in, token ids out: the scheduler, the runner and the process that holds them."""
