"""OpenAI's protocol for a pool's models of text, as an ASGI application: `uvicorn tensorbroker.api:app`.

It is an ordinary client, of the pool that `tb.connect()` would reach. Variables hold its settings.
"""

import os
from importlib.util import find_spec

if find_spec("starlette") is None:
    raise ModuleNotFoundError("No module named 'starlette': the API needs `pip install tensorbroker[api]`")

from tensorbroker.api._app import create_app
from tensorbroker_protocol.host.api import ApiSettings

__all__ = ["app"]

app = create_app(ApiSettings.of(os.environ))
