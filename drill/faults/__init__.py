"""What the drill does to the pipeline. drill/schedule.py lists the faults by name."""
