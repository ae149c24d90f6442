"""lmhp-both: train a reward model, and then a policy against it. The work is in methods/both.py."""

import sys
from pathlib import Path

if not __package__:  # run as a file, perhaps from a clone that is not installed
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lm_human_preference_details.methods.both import main

if __name__ == "__main__":
    main()
