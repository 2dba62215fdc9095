"""Find what has changed in the user's objects, pickle that, and put it back in place in another process."""
