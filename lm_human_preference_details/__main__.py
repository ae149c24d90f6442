"""`python lm_human_preference_details policy FLAGS` is `lmhp-policy FLAGS`, even in a clone that is not installed."""

import importlib
import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

OWN_MAINS = {"prepare": "prepare_data", "both": "methods.both", "plan": "plan_memory"}

if __name__ == "__main__":
    name = sys.argv.pop(1) if sys.argv[1:] else ""
    module = importlib.import_module(f"lm_human_preference_details.{OWN_MAINS.get(name, 'commands')}")
    command = getattr(module, "main" if name in OWN_MAINS else f"lmhp_{name}", None)
    if command is None:
        print(f"error: there is no command lmhp-{name}; give one such as policy or evaluate", file=sys.stderr)
        sys.exit(2)
    sys.argv[0] = f"lmhp-{name}"
    command()
