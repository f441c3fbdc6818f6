"""Running a job: the runner, its training loop and its hooks."""
