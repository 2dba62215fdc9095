"""What every part of a worker stands on: its ranks, its device, its seeds and its clocks."""
