"""What the manual's page on models without gradients speaks of: a service, and an ONNX file."""

import io
import json
import threading
import warnings
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import toys


def export(model, example, path="net.onnx", free_batch=True):
    axes = {"x": {0: "batch"}} if free_batch else None
    with warnings.catch_warnings(action="ignore"):  # The newer exporter takes seconds.
        torch.onnx.export(
            model, (example,), path, input_names=["x"], dynamic_axes=axes, dynamo=False
        )
    return path


@contextmanager
def serving(model, monkeypatch):
    """On loopback, at CLASSIFIER_URL. Gives the list of the labels that it has answered with."""
    answered = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            file = io.BytesIO(self.rfile.read(int(self.headers["Content-Length"])))
            answered.append(int(toys.classes(model, to_tensor(Image.open(file))[None])))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"label": answered[-1]}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("CLASSIFIER_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield answered
        finally:
            server.shutdown()
