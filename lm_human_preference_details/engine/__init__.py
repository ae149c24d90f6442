"""Loading, placing, running, stepping, logging and saving models. It knows no method."""
