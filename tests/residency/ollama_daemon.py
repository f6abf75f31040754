"""Real Ollama, with a folder of models that a test may change."""

import os
import shutil
import signal
from contextlib import suppress

import httpx


class Daemon:
    def __init__(self, setup, folder):
        self._setup, self._models = setup, folder / "ollama-models"
        shutil.copytree(setup.OLLAMA_MODELS / "manifests", self._models / "manifests")
        shutil.copytree(
            setup.OLLAMA_MODELS / "blobs", self._models / "blobs", copy_function=os.symlink
        )
        self.port = setup.free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        self.process = self._setup.start_ollama(self.port, self._models)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ask(self, route, **body):
        method = "DELETE" if route == "delete" else "POST" if body else "GET"
        url = f"{self.url}/api/{route}"
        return httpx.request(method, url, json=body or None, timeout=60, trust_env=False)

    def loaded(self):
        return [model["name"] for model in self.ask("ps").json()["models"]]
