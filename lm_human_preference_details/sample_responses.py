"""lmhp-sample: sample responses, and label them. The work is in evaluation/sample.py."""

import sys
from pathlib import Path

if not __package__:  # run as a file, perhaps from a clone that is not installed
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lm_human_preference_details.commands import lmhp_sample as main

if __name__ == "__main__":
    main()
