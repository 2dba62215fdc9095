"""The commands that call AWS."""
