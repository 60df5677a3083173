"""One module for each kind of job. Each has `run(job, reporter)`, and `Job.task` names it."""
