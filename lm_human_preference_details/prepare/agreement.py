"""Combining the judgements of one pair that stand in several rows, and measuring how far all of them agree."""

from typing import Any

from .conversations import leader, vote_shares
from .splitting import Store
from .terminal import counted, say
from .writing import Tally

MERGED = "comparison(s) were merged into the majority's"
UNDECIDED = "comparison(s) were merged into a tie, which all the judgements of their pair make"


def combine(store: Store, tally: Tally, mappings: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Rows that disagree may all stay, since a reward model learns the odds from them. Not where most tied."""
    by_majority = any(mapping["combine"] == "majority" for mapping in mappings)
    are_people = any(mapping["who"] for mapping in mappings)  # or else repeated rows may be mere copies
    store.run("CREATE INDEX by_pair ON votes (pair)")
    pairs = judgements = unanimous = shares = repeated = 0
    judged = "SELECT pair, sum(count), count(DISTINCT place) FROM votes GROUP BY pair HAVING sum(count) > 1"
    for pair, total, rows in counted(store.run(judged), "combining"):
        votes = dict(store.run("SELECT choice, sum(count) FROM votes WHERE pair = ? GROUP BY choice", [pair]))
        votes = {choice: count for choice, count in votes.items() if count}
        pairs, judgements, unanimous = pairs + 1, judgements + int(total), unanimous + (len(votes) == 1)
        shares += sum(count * (count - 1) for count in votes.values()) / (total * (total - 1))
        repeated += rows > 1
        if rows > 1 and (by_majority or (are_people and votes.get(None) == max(votes.values()))):
            keep_one(store, tally, pair, votes)
    if not pairs:
        return None
    say(
        f"{pairs} pair(s) were judged more than once, {judgements} times in all. Two judgements of one pair agree "
        f"{shares / pairs:.0%} of the time, and {unanimous} pair(s) are unanimous."
    )
    if repeated and not by_majority:
        say(f"{repeated} pair(s) stand in several rows, which all count; --combine majority would keep one of each.")
    return {"pairs": pairs, "judgements": judgements, "unanimous": unanimous, "agreement": shares / pairs}


def keep_one(store: Store, tally: Tally, pair: int, votes: dict[int | None, float]) -> None:
    """The first row that has the winner of all these votes, or else the first. It gains their shares."""
    winner = leader(votes)
    select = "SELECT number, place FROM votes WHERE pair = ? AND number ORDER BY choice IS NOT ?, number"
    for order, (number, place) in enumerate(store.run(select, [pair, winner]).fetchall()):
        if order:
            store.run("DELETE FROM examples WHERE rowid = ?", [number])
            tally.place = place
            tally.note(UNDECIDED if winner is None else MERGED, 1)
        else:
            example = store.get(number)
            choices = [store.draw(text.strip()) for text in example.responses]
            best = choices.index(winner) if winner in choices else None
            store.put(number, example._replace(best=best, shares=vote_shares(votes, choices)))
