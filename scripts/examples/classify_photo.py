"""Say what a photograph shows, with ResNet-50 from Hugging Face."""

import argparse

import numpy as np
from PIL import Image, ImageOps

import tensorbroker as tb

REPOSITORY = "microsoft/resnet-50"


def pixels(path):
    with Image.open(path) as photo:
        square = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (224, 224))
    standardised = (np.asarray(square) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return standardised.transpose(2, 0, 1)[None].astype(np.float32)


def main():
    from transformers import AutoConfig

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo")
    image = pixels(parser.parse_args().photo)
    model, labels = tb.transformers.load(f"hf://{REPOSITORY}"), AutoConfig.from_pretrained(REPOSITORY).id2label
    chances, classes = tb.topk(tb.nn.softmax(model(image)[0]), 5)
    for chance, number in zip(chances.tolist(), classes.tolist()):
        print(f"{chance:6.1%}  {labels[number]}")


if __name__ == "__main__":
    main()
