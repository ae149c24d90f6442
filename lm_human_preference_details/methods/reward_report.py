"""What lmhp-reward prints of its held-out checks."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..engine.logs import RunLog
from ..settings.errors import printable
from ..train_reward_accelerate import length_line, share_text


def warn_of_length(report: dict[str, Any], log: RunLog) -> None:
    """H4. A model may lose to "the longer wins" and yet know more, so that counts only where nothing else tells."""
    if "length_balanced_accuracy" in report:
        is_poor = report["length_balanced_accuracy_low"] <= 0.5
        figures = f"its length-balanced accuracy is {share_text(report, 'length_balanced_accuracy')}"
    else:
        is_poor = "longer_wins" in report and report["accuracy"] <= report["longer_wins"]
        figures = "it does no better than choosing the longer response"
    if is_poor:
        fix = "try more data, --control_length, another --lr or a larger --base_model"
        log.warn("longer wins", f"PPO may learn only length from this model, since {figures}; {fix}")


def show_accuracy(reports: dict[str, dict[str, Any]]) -> None:
    for name, report in reports.items():
        title = name.replace("_", "-").capitalize()
        if "accuracy" in report:
            print(f"{title} accuracy: {report['accuracy']:.1%}")
        if "groups" in report:
            groups = Table("group", "items", "accuracy", "95% interval", "longer wins")
            for group, row in {"all": report, **report["groups"]}.items():
                shares = "{accuracy:.1%}|{accuracy_low:.1%} to {accuracy_high:.1%}|{longer_wins:.1%}".format(**row)
                groups.add_row(Text(printable(group)), str(row["items"]), *shares.split("|"))
            calibration = Table("model's confidence", "items", "accuracy")
            for row in report["calibration"]:
                calibration.add_row(f"{row['confidence']:.1%}", str(row["items"]), f"{row['accuracy']:.1%}")
            Console().print(groups, calibration)
            print(length_line(report))
