"""lmhp-evaluate, lmhp-score and lmhp-sample: their models, measures, judges and reports."""
