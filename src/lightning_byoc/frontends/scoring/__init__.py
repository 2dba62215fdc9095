"""The tasks `test` and `predict`, which score data with a trained model."""
