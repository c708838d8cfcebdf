"""A web app whose forked workers share one model on one GPU.

    gunicorn --chdir scripts/examples --workers 4 --preload web_app:app
    curl -d '[784 pixel values from 0 to 1]' http://127.0.0.1:8000/

The model is loaded once, before the fork. Requests that reach different workers together run as one batch.
"""

import json
import os

import numpy as np
from digits import load_digits, nearest_label

import tensorbroker as tb

PIXELS = 784

client = tb.connect()
(images, labels), _ = load_digits()
known = tb.publish("digits", {"images": images, "labels": labels, "norms": (images * images).sum(axis=1)})
classify = tb.compile(lambda image: nearest_label(tb, known, image))


def app(environ, start_response):
    try:
        image = np.array(json.load(environ["wsgi.input"]), np.float32).reshape(1, PIXELS)
    except (ValueError, TypeError):
        status, answer = "400 Bad Request", {"error": f"send a JSON list of {PIXELS} numbers"}
    else:
        status, answer = "200 OK", {"digit": int(classify(image)), "process": os.getpid(), "on": client.backend}
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
