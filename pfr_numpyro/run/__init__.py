"""What drives a sweep: schedules, the chain runner, stores, checkpoints, devices and convergence."""
