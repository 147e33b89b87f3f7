"""Draws the output of `reid-engine search --json`, read from stdin: each query beside its matches."""

import argparse
import json
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

CROP_WIDTH, CROP_HEIGHT = 64, 128
CAPTION_HEIGHT = 24
GAP = 6
MARGIN = 16
QUERIES_IN_A_ROW = 2


def draw_result(line: str) -> Image.Image:
    result = json.loads(line)
    crops = [(result["source"], "query")]
    crops += [(match["source"], f"{match['similarity']:.2f}") for match in result["matches"]]
    strip = Image.new("RGB", (len(crops) * (CROP_WIDTH + GAP) + GAP, CROP_HEIGHT + CAPTION_HEIGHT), "white")
    pen, font = ImageDraw.Draw(strip), ImageFont.load_default(15)
    for place, (source, caption) in enumerate(crops):
        # A wider gap sets the query apart.
        left = place * (CROP_WIDTH + GAP) + (2 * GAP if place else 0)
        with Image.open(source) as crop:
            strip.paste(crop.resize((CROP_WIDTH, CROP_HEIGHT)), (left, 0))
        pen.text((left + CROP_WIDTH / 2, CROP_HEIGHT + CAPTION_HEIGHT / 2), caption, "black", font, anchor="mm")
    return strip


def arrange(strips: list[Image.Image]) -> Image.Image:
    width, height = max(strip.width for strip in strips) + 2 * MARGIN, strips[0].height + MARGIN
    rows = -(-len(strips) // QUERIES_IN_A_ROW)
    sheet = Image.new("RGB", (QUERIES_IN_A_ROW * width, rows * height + GAP), "white")
    for index, strip in enumerate(strips):
        row, column = divmod(index, QUERIES_IN_A_ROW)
        sheet.paste(strip, (column * width + MARGIN, row * height + MARGIN))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="the PNG file to write")
    picture = parser.parse_args().picture
    strips = [draw_result(line) for line in sys.stdin]
    if not strips:
        parser.error("stdin holds no results")
    picture.parent.mkdir(parents=True, exist_ok=True)
    # A palette keeps the file small.
    arrange(strips).quantize(256, Image.Quantize.FASTOCTREE).save(picture, optimize=True)


if __name__ == "__main__":
    main()
