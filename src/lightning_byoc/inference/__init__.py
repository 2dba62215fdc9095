"""Export a trained model, load it again, and score data with it."""
