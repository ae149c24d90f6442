"""lmhp-sft: fine-tune a language model on demonstrations. The method is in methods/sft.py."""

import sys
from pathlib import Path

if not __package__:  # run as a file, perhaps from a clone that is not installed
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lm_human_preference_details.commands import lmhp_sft as main
from lm_human_preference_details.settings.errors import InputError
from lm_human_preference_details.settings.sft import Args, DemonstrationTask, parse_args

__all__ = ["Args", "DemonstrationTask", "InputError", "main", "parse_args", "train"]

if __name__ == "__main__":
    main()
else:  # --help need not wait for torch
    from lm_human_preference_details.methods.sft import train
