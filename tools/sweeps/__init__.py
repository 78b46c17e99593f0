"""The parts of tools/sweep.py: its shapes, and its two ways to judge selection."""
