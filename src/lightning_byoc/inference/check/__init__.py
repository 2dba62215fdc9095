"""Whether an export, loaded in a clean process, is the trained model."""
