"""Writes sentences about made-up people, each with its facts as JSON.

    python experiments/smollm2_json/make_data.py FOLDER

No set of facts is in two files. `test_new_words.jsonl` also has only names, cities and jobs that SFT never sees.
`prompts_new_words.jsonl`, for stage two, has those words too, and no answers.
"""

import json
import random
import sys
from pathlib import Path

NAMES = """
Aaron Abigail Adam Ahmed Aisha Alan Albert Alice Amara Amelia Andrew Angela Anna Anthony Arjun Arthur Barbara Beatrice
Benjamin Bianca Boris Brian Bruno Camille Carlos Carmen Caroline Catherine Charles Chloe Clara Colin Daniel David
Deborah Dennis Diana Diego Dmitri Dorothy Edward Elena Elias Elizabeth Emily Emma Eric Esther Ethan Eva Farah Fatima
Felix Fiona Frank Gabriel George Giulia Gloria Grace Gregory Hannah Harold Hassan Helen Henry Hiroshi Hugo Ian Ibrahim
Ingrid Irene Isaac Isabel Ivan Jack Jacob James Janet Jasmine Javier Jessica Joan Jonas Joseph Julia Karen Karim Keith
Kenji Kevin Laura Leila Leon Liam Linda Louis Lucas Lucy Luis Marco Margaret Maria Martin Mary Matteo Maya Mei Michael
Miguel Miriam Monica Nadia Naomi Natalie Nathan Nicholas Nina Noah Nora Oliver Olivia Omar Oscar Pablo Patrick Paul
Pedro Peter Philip Priya Rachel Rafael Ravi Rebecca Richard Robert Rosa Ruth Samuel Sandra Sarah Simon Sofia Stefan
Stella Susan Tariq Teresa Thomas Tobias Valerie Vera Victor Walter Wendy William Yasmin Yusuf Zoe
""".split()  # noqa: SIM905
CITIES = """
Accra Adelaide Amsterdam Ankara Athens Atlanta Auckland Austin Baltimore Bangkok Barcelona Beijing Belfast Bergen Berlin
Bologna Bordeaux Boston Brisbane Bristol Brussels Budapest Cairo Calgary Cardiff Chennai Chicago Cologne Copenhagen
Dakar Dallas Delhi Denver Detroit Dhaka Dubai Dublin Edinburgh Florence Frankfurt Geneva Glasgow Hamburg Hanoi Havana
Helsinki Houston Istanbul Jakarta Karachi Kyoto Lagos Leeds Lima Lisbon Liverpool London Lyon Madrid Manchester Manila
Melbourne Memphis Miami Milan Montreal Mumbai Munich Nairobi Naples Osaka Oslo Ottawa Oxford Paris Perth Phoenix Porto
Prague Quito Riga Rome Santiago Seattle Seoul Seville Shanghai Singapore Stockholm Sydney Taipei Tokyo Toronto Tunis
Turin Valencia Vancouver Venice Vienna Warsaw Zagreb Zurich
""".split()  # noqa: SIM905
JOBS = """
accountant actor architect artist astronomer baker banker barber biologist builder butcher carpenter cashier chef
chemist cleaner clerk coach composer cook dancer dentist designer detective doctor driver economist editor electrician
engineer farmer firefighter florist gardener geologist guide historian illustrator inspector journalist judge lawyer
librarian manager mechanic midwife miner musician nurse optician painter pharmacist photographer physicist pilot plumber
poet professor programmer reporter sailor scientist sculptor secretary singer soldier surgeon tailor teacher translator
tutor waiter welder writer
""".split()  # noqa: SIM905
SENTENCES = (
    "{name} is {age} and works as {a} {job} in {city}.",
    "{name}, {age}, is {a} {job} from {city}.",
    "In {city} lives {name}, {a} {job} aged {age}.",
    "At {age}, {name} is {a} {job} in {city}.",
    "The {job} {name} lives in {city} and is {age}.",
    "{name} of {city} is {age} and {a} {job}.",
    "Meet {name}, {a} {city} {job} who just turned {age}.",
    "{city} is home to {name}, {age}, {a} {job}.",
    "Our {job} in {city} is {name}, who is {age}.",
    "Now {age}, the {city} {job} is called {name}.",
)
SYSTEM = "Rewrite as JSON."
SIZES = {"train": 20_000, "validation": 128, "test": 512, "test_new_words": 256, "prompts_new_words": 1000}


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng, used = random.Random(0), set[str]()
    for split, size in SIZES.items():
        is_new = split.endswith("new_words")
        names, cities, jobs = (
            [w for i, w in enumerate(words) if (i % 8 == 0) == is_new] for words in (NAMES, CITIES, JOBS)
        )
        lines: list[str] = []
        while len(lines) < size:
            job = rng.choice(jobs)
            facts = {"name": rng.choice(names), "age": rng.randint(18, 79), "city": rng.choice(cities), "job": job}
            sentence = rng.choice(SENTENCES).format(a="an" if job[0] in "aeiou" else "a", **facts)
            if (answer := json.dumps(facts, separators=(",", ":"))) not in used:
                used.add(answer)
                response = {} if split.startswith("prompts") else {"response": answer}
                lines.append(json.dumps({"system": SYSTEM, "prompt": sentence, **response}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
