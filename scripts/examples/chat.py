"""Chat with a language model from the hub. Start it in several terminals: they share the weights, and each step.

python scripts/examples/chat.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import sys
from pathlib import Path

import tensorbroker as tb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="OWNER/REPO on the hub, or a folder")
    parser.add_argument("--temperature", type=float, default=0.3)
    options = parser.parse_args()
    source = options.model
    model = tb.transformers.load(source if Path(source).is_dir() else f"hf://{source.removeprefix('hf://')}")
    messages = []
    print("> ", end="", flush=True)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        answer = ""
        for piece in tb.text.chat(model, messages, max_new_tokens=200, temperature=options.temperature, top_p=0.9):
            print(piece, end="", flush=True)
            answer += piece
        messages.append({"role": "assistant", "content": answer})
        print("\n> ", end="", flush=True)


if __name__ == "__main__":
    main()
