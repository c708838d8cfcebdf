"""Conway's Game of Life on a torus. Each frame is read while the next is computed, and all go into a GIF."""

import argparse
import asyncio

import numpy as np
from PIL import Image

import tensorbroker as tb

NEIGHBOURS = np.float32([[[[1, 1, 1], [1, 0, 1], [1, 1, 1]]]])


def step(board):
    """Advance a board of 0 and 1, in place."""
    counts = tb.nn.conv2d(tb.pad(board, 1, "wrap")[None], NEIGHBOURS)[0]
    board[(counts < 2) | (counts > 3)] = 0
    board[counts == 3] = 1


async def frames(board, steps):
    for _ in range(steps):
        reading = board.numpy_async()  # of the board as it is now, whatever the step does to it
        step(board)
        yield await reading
    yield await board.numpy_async()


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", default="life.gif")
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    board = (tb.random.uniform(size=(options.size, options.size), seed=0) < 0.3).astype(tb.float32)
    first, *rest = [Image.fromarray(frame > 0) async for frame in frames(board, options.steps)]
    first.save(options.output, save_all=True, append_images=rest, duration=50, loop=0)
    print(f"{options.output}: {1 + len(rest)} frames, and {int(board.sum())} cells alive at the end")


if __name__ == "__main__":
    asyncio.run(main())
