"""The parent process of a benchmark run, which starts the workers and reports their results."""
