"""Self-contained RLHF trainers, and the tools round them. Start reading in minimal/."""
