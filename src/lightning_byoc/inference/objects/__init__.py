"""A model as a pickle: what goes in, what is left out, and how its classes come back."""
