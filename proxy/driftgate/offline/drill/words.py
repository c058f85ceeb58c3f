"""Seeded text for a drill's requests. All of it is model-written."""

import random

REPEAT = "Repeat this exactly:\n"

_THINGS = (
    "harbours", "glaciers", "bread", "railways", "bees", "libraries", "volcanoes", "chess", "bicycles",
    "clocks", "deserts", "violins", "maps", "owls", "bridges", "coffee", "comets", "gardens", "lighthouses",
    "tides", "rivers", "paper", "markets", "glass", "storms", "radios", "olives", "castles", "whales",
)  # fmt: skip
_READERS = (
    "a child",
    "an engineer",
    "a tourist",
    "a doctor",
    "a farmer",
    "a poet",
    "a sailor",
    "my neighbour",
)
_ASKS = (
    "Explain {thing} to {reader}.",
    "Tell {reader} a story about {thing} and {other}.",
    "What should {reader} know about {thing}? Give {number} facts.",
    "Compare {thing} with {other}, for {reader}.",
    "Write {reader} a letter about {thing}, dated {year}.",
    "How did {thing} change after {year}?",
)
_LANGUAGES = ("Python", "Rust", "SQL", "JavaScript", "Bash", "C")
_JOBS = ("sorts", "counts", "merges", "validates", "caches", "prints")
_IN_OTHER_SCRIPTS = (
    "请介绍一下{year}年的海港和山区。",
    "{year}年の港町について教えてください。",
    "Расскажи, как жили в горах в {year} году.",  # noqa: RUF001
    "صف لي السوق القديم في عام {year}.",
    "सन {year} के बाज़ार का वर्णन कीजिए।",
    "{year}년의 항구 도시를 설명해 주세요.",
    "Décris la forêt où Zoë a marché en {year}.",
)
_SYMBOLS = ("🦊", "🙂", "👩‍🔬", "你好", "größer", "Ω", "नमस्ते", "한글", "𝔘")  # noqa: RUF001
_VERBS = ("follow", "outlast", "need", "shelter", "puzzle", "feed", "hide", "outnumber")
_PLACES = ("north", "south", "city", "valley", "islands", "hills", "plain", "marsh")


def thing(rng: random.Random) -> str:
    return rng.choice(_THINGS)


def question(rng: random.Random) -> str:
    first, other = rng.sample(_THINGS, 2)
    numbers = {"number": rng.randint(3, 12), "year": rng.randint(1700, 2020)}
    return rng.choice(_ASKS).format(thing=first, other=other, reader=rng.choice(_READERS), **numbers)


def coding_task(rng: random.Random) -> str:
    job = f"{rng.choice(_JOBS)} up to {rng.randint(2, 999)} {thing(rng)}"
    return f"Write a function in {rng.choice(_LANGUAGES)} that {job}."


def foreign_question(rng: random.Random) -> str:
    return rng.choice(_IN_OTHER_SCRIPTS).format(year=rng.randint(1700, 2020))


def symbols(rng: random.Random) -> str:
    """Characters that most tokenisers split into several tokens."""
    return " ".join(rng.sample(_SYMBOLS, 3))


def sentence(rng: random.Random) -> str:
    subject = f"In the {rng.choice(_PLACES)}, {rng.randint(2, 99)} {thing(rng)}"
    return f"{subject} {rng.choice(_VERBS)} the {thing(rng)}."


def notes(rng: random.Random, sentences: int) -> str:
    return " ".join(sentence(rng) for _ in range(sentences))
