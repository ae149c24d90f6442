"""The parts of evaluate_policy.py: its flags, models, measures, judges and report."""
