"""Draws pictures of one shape, each with a question about it: `draw.py FOLDER`."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow", "magenta", "cyan")
PLACES = {"left": (0.2, 0.5), "right": (0.8, 0.5), "top": (0.5, 0.2), "bottom": (0.5, 0.8)}
COUNTS = {"train": 4000, "test": 512}


def draw(rng: random.Random, path: Path) -> dict[str, str]:
    colour, place, size = rng.choice(COLOURS), rng.choice(list(PLACES)), (rng.randint(48, 96), rng.randint(48, 96))
    image, radius = Image.new("L", size, rng.randrange(256)).convert("RGB"), min(size) * rng.uniform(0.1, 0.18)
    x, y = (length * (share + rng.uniform(-0.07, 0.07)) for length, share in zip(size, PLACES[place], strict=True))
    ImageDraw.Draw(image).regular_polygon((x, y, radius), rng.choice((3, 4, 20)), rng.randrange(360), colour)
    image.save(path)
    question, answer = rng.choice([("Colour?", colour), ("Where?", place)])
    return {"image": f"images/{path.name}", "prompt": question, "response": answer}


def main(folder: Path) -> None:
    (folder / "images").mkdir(parents=True)
    rng = random.Random(0)
    splits = {
        split: [draw(rng, folder / "images" / f"{split}{number}.png") for number in range(count)]
        for split, count in COUNTS.items()
    }
    others = rng.sample(splits["test"], COUNTS["test"])
    splits["shuffled"] = [one | {"image": other["image"]} for one, other in zip(splits["test"], others, strict=True)]
    for split, records in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
