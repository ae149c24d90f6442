"""For a recipe: what lmhp-plan advises, unless that would change the result. It takes lmhp-plan's flags.

The needs go to stderr. Two lines are printed: the launcher's words, if one is needed, and the trainer's.
"""

import sys
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from lm_human_preference_details import plan_memory
from lm_human_preference_details.settings.errors import as_command, require


def main() -> None:
    with as_command("run it again"):
        own = ["--host_gib", str(psutil.virtual_memory().total / 2**30)]
        options, words, machine = plan_memory.read_options(own + sys.argv[1:], __doc__)
        report = plan_memory.make_report(options, words, machine)
        advice = report["advice"]
        room = f"{machine.gpus} GPUs of {machine.gpu_gib:g} GiB, beside {machine.host_gib:.0f} GiB of main memory"
        is_same = advice and advice["settings"]["lora_rank"] == report["given"]["settings"]["lora_rank"]
        require(is_same, f"the {options.trainer} stage does not fit {room}; see lmhp-plan for what would")
    print(f"{options.trainer}, by the plan: {plan_memory.needs(advice, machine)}.", file=sys.stderr)
    print(*advice["launch"])
    print(*advice["flags"])


if __name__ == "__main__":
    main()
