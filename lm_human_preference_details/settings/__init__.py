"""Flags, presets and their precedence. Nothing here needs torch, so --help and a wrong flag are answered at once."""
