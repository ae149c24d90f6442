"""Self-contained RLHF scripts. None of them imports another."""
