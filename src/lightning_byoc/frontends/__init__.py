"""How a user's code becomes a Trainer, a model and its data."""
