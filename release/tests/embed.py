"""The wheel's caller for python/tests/agrees.py, which describes its arguments and its output."""

import sys

import numpy as np
from reid_engine import Engine, Frame


def main(device: str, width: str, height: str, *corners: str) -> None:
    pixels = np.frombuffer(sys.stdin.buffer.read(), np.uint8).reshape(int(height), int(width), 3)
    frame = Frame(pixels, np.array(corners, float).reshape(-1, 4), "bgr")
    np.savetxt(sys.stdout, Engine(device=device).embed(frame).features)


if __name__ == "__main__":
    main(*sys.argv[1:])
