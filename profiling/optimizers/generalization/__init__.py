"""The parts of the race on test error: its data, its tasks, its runs and its results."""
