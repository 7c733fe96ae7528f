"""How much of a job is done: how its parts count, and how it is shown."""
