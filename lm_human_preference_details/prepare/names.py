"""What a column's name says: the usual names of each role, and the words that hint at one."""

import re

# As `key_of` spells them. The first that a source has is taken.
NAMES = {
    "prompt": "prompt query question instruction prompts instructions problem input inputs context",
    "messages": "messages conversations conversation dialogue dialog chat",
    "input": "input context",
    "system": "system systemprompt",
    "history": "history",
    "tools": "tools functions",
    "chosen": "chosen chosenresponse responsechosen chosenanswer answerchosen textchosen chosenmessages preferred "
    "preferredresponse preferredoutput accepted responsej winner better good",
    "rejected": "rejected rejectedresponse responserejected rejectedanswer answerrejected textrejected "
    "rejectedmessages dispreferred nonpreferredoutput reject responsek loser worse bad",
    "response": "response completion output answer reply target reference summary syssumm decoded highlights",
    "text": "text sentence review snippet reviewtext content comment tweet document article post body src",
    "rating": "rating score label stars sentiment reward polarity rank",
    "reference": "reference gold goldanswer referenceanswer refsumm",
    "answers": "responses answers completions outputs candidates generations samples choices options predictions",
    "ranked": "ranked rankedresponses rankedanswers rankedcompletions rankedoutputs responsesranked answersranked",
}
VERDICTS = {
    "winner": "winner best choice preference preferred better chosen selected verdict vote bestindex bestanswer "
    "bestresponse winnerindex betterresponseid betterabortie",
    "pairs": "preferences verdicts pairwise",
    "votes": "votes vote winnermodel voteshares",
    "scores": "scores score ratings rating rewards reward overallscore pmscore",
    "ranks": "ranks rank ranking rankings",
    "order": "order",
    "label": "label labels",
}
WHO = re.compile(
    "(annotator|rater|judge|worker|labell?er|reviewer|voter|person|participant|user)(id|name)?|email(address)?"
)
METADATA = re.compile(
    "(?!.*valid$).*id|idx|index|split|source|dataset|category|topic|type|lang(uage)?|url|title|meta(data)?|model(name)?"
    f"|date|.*time(stamp)?|(created|updated)(at)?|(?!user$)(?:{WHO.pattern})|"
)
PERSON = re.compile(
    r"(annotator|rater|judge|worker|labell?er|reviewer|voter|person)(\d+|[a-h])(choice|vote|label|preference|verdict)?"
    r"|(vote|label|choice|preference|winner|verdict)\d+"
)
# Names that the trainers give a meaning. A column that has one and merely travels along is renamed.
RESERVED = re.compile(r"query|prompt|messages|reference|responses?|best|chosen|rejected|groups|sample\d*")


def words_of(name: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name[:300]).casefold()))


def any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"\b(is)?({words})s?\b")


BETTER = "winner|win|best|better|choice|chosen|preference|preferred|prefer|selected|pick|picked|verdict|vote"
GRADE = "feedback|thumb|label|judge?ment|decision"
NAMES_BETTER = any_word(BETTER)
NAMES_WORSE = any_word("loser?|lost|worse|worst|least|less|not|rejected|dispreferred|bad")
NAMES_GRADE = any_word(f"{GRADE}|verdict|rating|quality|grade|evaluation|assessment")  # its values may be any words
NAMES_VERDICT = any_word(f"{BETTER}|{GRADE}|loser|worse|worst|tie|swap|swapped|flip|flipped|(annotator|rater) \\d+")
NAMES_RANK = any_word("rank|ranking|order|place|position")
NAMES_PROMPT = re.compile(
    r"\b(prompt|question|query|instruction|request|ask|(user|human|system|customer) (message|input|turn|text)|^user$)s?"
    r"( (text|body|content))?$"
)
# A name with one of these tells about a verdict, or gives a model's guess at it.
NAMES_REMARK = re.compile(r"score|shares|rating|reward|strength|margin|length|confidence|suggestion|prediction|\bby$")
