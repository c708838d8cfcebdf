"""What the ops compute with: the part of `tensorbroker` that lies below this folder."""

from tensorbroker import fft, linalg, nn, random
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api._namespace import *  # noqa: F403
from tensorbroker_protocol.errors import Unsupported
