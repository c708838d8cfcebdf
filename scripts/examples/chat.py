"""Chat with a small language model. Start it in several terminals: they share the weights, and each step.

optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct --task text-generation-with-past smol
python scripts/examples/chat.py smol
"""

import argparse
import sys
from pathlib import Path

from tokenizers import Tokenizer

import tensorbroker as tb

# The model was trained on turns of this form.
TURN, END = "<|im_start|>{}\n", "<|im_end|>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="with model.onnx and tokenizer.json")
    parser.add_argument("--temperature", type=float, default=0.3)
    options = parser.parse_args()
    model = tb.onnx.load(options.folder / "model.onnx")
    markup, plain = (Tokenizer.from_file(str(options.folder / "tokenizer.json")) for _ in range(2))
    plain.encode_special_tokens = True  # so that what the user types cannot end a turn
    end, history = markup.token_to_id(END), []
    print("> ", end="", flush=True)
    for line in sys.stdin:
        history += markup.encode(TURN.format("user")).ids + plain.encode(line.strip()).ids
        history += markup.encode(f"{END}\n{TURN.format('assistant')}").ids
        answer, shown = [], ""
        for token in tb.generate(model, history, 200, temperature=options.temperature, top_p=0.9, eos_token_id=end):
            answer.append(token)
            text = markup.decode(answer).rstrip("\ufffd")  # a character may take several tokens
            print(text.removeprefix(shown), end="", flush=True)
            shown = text
        history += [token for token in answer if token != end] + markup.encode(f"{END}\n").ids
        print("\n> ", end="", flush=True)


if __name__ == "__main__":
    main()
