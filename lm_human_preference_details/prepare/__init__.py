"""The parts of prepare_data.py: its sources, their rows and layouts, the split, and writing."""
