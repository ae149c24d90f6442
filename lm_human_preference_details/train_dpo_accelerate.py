"""lmhp-dpo: tune a language model on comparisons. The method is in methods/dpo.py."""

import sys
from pathlib import Path

if not __package__:  # run as a file, perhaps from a clone that is not installed
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lm_human_preference_details.commands import lmhp_dpo as main
from lm_human_preference_details.settings.dpo import Args, Task, parse_args
from lm_human_preference_details.settings.errors import InputError

__all__ = ["Args", "Task", "InputError", "main", "parse_args", "train"]

if __name__ == "__main__":
    main()
else:  # --help need not wait for torch
    from lm_human_preference_details.methods.dpo import train
