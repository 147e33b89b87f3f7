"""Seeded drawings of people, for examples and tests. `python -m reid_train.figures FOLDER` draws the example crops."""

import argparse
import colorsys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 64, 128
OVERSAMPLING = 3
CAMERAS = 3
SKINS = ((240, 200, 170), (205, 155, 115), (150, 100, 70), (95, 62, 45))
HAIRS = ((25, 20, 20), (85, 55, 30), (190, 160, 90), (160, 160, 160))
CAMERA_TINTS = ((1.0, 1.0, 1.0), (1.08, 1.0, 0.88), (0.85, 0.9, 1.0))

Colour = tuple[int, ...]


@dataclass(frozen=True)
class Person:
    skin: Colour
    hair: Colour
    top: Colour
    bottom: Colour
    shoes: Colour
    stripes: Colour | None
    bag: Colour | None
    shorts: bool
    long_sleeves: bool
    half_width: float


def _colour(random: np.random.Generator, saturation: tuple[float, float], value: tuple[float, float]) -> Colour:
    rgb = colorsys.hsv_to_rgb(random.random(), random.uniform(*saturation), random.uniform(*value))
    return tuple(round(255 * channel) for channel in rgb)


def invent_person(random: np.random.Generator) -> Person:
    return Person(
        skin=SKINS[random.integers(len(SKINS))],
        hair=HAIRS[random.integers(len(HAIRS))],
        top=_colour(random, (0.3, 1.0), (0.4, 1.0)),
        bottom=_colour(random, (0.1, 0.9), (0.1, 0.8)),
        shoes=_colour(random, (0.0, 0.3), (0.05, 0.95)),
        stripes=_colour(random, (0.0, 0.6), (0.1, 1.0)) if random.random() < 0.35 else None,
        bag=_colour(random, (0.2, 0.9), (0.1, 0.7)) if random.random() < 0.4 else None,
        shorts=random.random() < 0.3,
        long_sleeves=random.random() < 0.5,
        half_width=random.uniform(10, 13),
    )


def draw_view(person: Person, camera: int, random: np.random.Generator) -> Image.Image:
    """The person in a new pose, place and light. Cameras count from 0, and each has its own tint."""
    image = Image.new("RGB", (WIDTH * OVERSAMPLING, HEIGHT * OVERSAMPLING), _colour(random, (0, 0.3), (0.4, 0.85)))
    pen = ImageDraw.Draw(image)
    ground = _colour(random, (0, 0.25), (0.35, 0.7))
    pen.rectangle((0, random.uniform(0.3, 0.7) * image.height, image.width, image.height), ground)
    centre, top, zoom = WIDTH / 2 + random.uniform(-4, 4), random.uniform(2, 7), random.uniform(0.92, 1.02)
    facing = random.choice([-1, 1])

    def at(*points: tuple[float, float]) -> list[tuple[float, float]]:
        return [((centre + facing * zoom * x) * OVERSAMPLING, (top + zoom * y) * OVERSAMPLING) for x, y in points]

    def limb(colour: Colour, thickness: float, *points: tuple[float, float]) -> None:
        width = thickness * zoom * OVERSAMPLING
        pen.line(at(*points), colour, round(width))
        for point in at(*points):
            pen.circle(point, width / 2, colour)

    half, stride, swing = person.half_width, random.uniform(0, 7), random.uniform(0, 5)
    for side in (-1, 1):
        knee, ankle = (side * (5 + stride / 2), 85), (side * (5 + stride), 111)
        limb(person.skin if person.shorts else person.bottom, 8, knee, ankle)
        limb(person.bottom, 10, (side * (half - 6), 62), knee)
        limb(person.shoes, 6, (ankle[0] - 1, 115), (ankle[0] + 4, 115))
        elbow, hand = (side * (half + 3 + swing / 2), 40), (side * (half + 2 + swing), 58)
        limb(person.skin, 5, elbow, (hand[0], 62))
        if person.long_sleeves:
            limb(person.top, 6, elbow, hand)
        limb(person.top, 7, (side * (half - 1), 23), elbow)
    pen.polygon(at((-half, 20), (half, 20), (half - 1, 62), (1 - half, 62)), person.top)
    if person.stripes:
        for y in range(27, 58, 9):
            pen.polygon(at((1 - half, y), (half - 1, y), (half - 1, y + 3), (1 - half, y + 3)), person.stripes)
    if person.bag:
        limb(person.bag, 2, (3 - half, 21), (half, 54))
        limb(person.bag, 11, (half + 1, 57), (half + 1, 64))
    limb(person.skin, 5, (0, 14), (0, 19))
    limb(person.hair, 14, (0, 7), (-0.5, 8))
    limb(person.skin, 10.5, (1, 10), (1, 12))

    light = np.array(CAMERA_TINTS[camera % CAMERAS]) * random.uniform(0.8, 1.1)
    pixels = np.asarray(image.reduce(OVERSAMPLING)) * light + random.normal(0, 2, (HEIGHT, WIDTH, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_people(people: int, images_each: int, seed: int) -> list[list[Image.Image]]:
    """For each person, views from the cameras in turn."""
    drawn = []
    for number in range(people):
        random = np.random.default_rng([seed, number])
        person = invent_person(random)
        drawn.append([draw_view(person, view % CAMERAS, random) for view in range(images_each)])
    return drawn


def draw_market_layout(folder: str | Path, people: int, images_each: int, seed: int) -> None:
    """Writes `people` for training and as many others for testing. A test person's first view is the query."""
    for index, views in enumerate(draw_people(2 * people, images_each, seed)):
        for view, image in enumerate(views):
            part = "bounding_box_train" if index < people else "bounding_box_test" if view else "query"
            path = Path(folder) / part / f"{index + 1:04}_c{view % CAMERAS + 1}s1_{view:06}_00.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)


def draw_examples(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for person, views in enumerate(draw_people(people=4, images_each=3, seed=30), start=1):
        for view, image in enumerate(views, start=1):
            image.save(folder / f"person{person}_view{view}.png", optimize=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Draws the example crops: four people, three views of each.")
    parser.add_argument("folder", type=Path)
    draw_examples(parser.parse_args().folder)
