"""One short loop for each trainer, and the advantages, losses and reward sources that they use."""
