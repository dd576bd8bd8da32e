"""From the entries of the schedule to the batches that a task gets."""
