"""A model behind HTTP: python serve.py WEIGHTS. Post an image, and get its detections as JSON."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from detr_plugins import Predictor
from detr_plugins.errors import InputError

MOST_BYTES = 30_000_000


def make_server(predictor, port=8000):
    class Handler(BaseHTTPRequestHandler):
        timeout = 30  # seconds

        def do_POST(self):
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal() or int(length) > MOST_BYTES:
                return self.answer(413, {"error": f"State a length of at most {MOST_BYTES} bytes."})
            try:
                return self.answer(200, predictor(self.rfile.read(int(length))).records())
            except InputError as error:
                return self.answer(400, {"error": str(error)})

        def answer(self, status, content):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    make_server(Predictor(sys.argv[1])).serve_forever()
