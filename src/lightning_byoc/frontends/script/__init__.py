"""Run a user's own script, and attach the container to each Trainer that it builds."""
