"""Installs real runtimes and two small models for `make test-inference`. Run it as a script."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import platformdirs

CACHE = Path(
    os.environ.get("COORDINATOR_TEST_INFERENCE") or platformdirs.user_cache_dir("coordinator-tests")
)
# Each in its own prefix: Ollama crashes if it finds llama.cpp's build of their common library.
OLLAMA = CACHE / "ollama/bin/ollama"
LLAMA_SERVER = CACHE / "llama.cpp/bin/llama-server"
OLLAMA_MODELS = CACHE / "ollama-models"
GGUF = CACHE / "smol-q8.gguf"
DONE = CACHE / "ready"
WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)


async def install_programs():
    from rattler import VirtualPackage, install, solve

    for spec, program in {
        "ollama 0.24.* cpu*": OLLAMA,
        "llama.cpp 9222.* cpu*": LLAMA_SERVER,
    }.items():
        records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
        await install(records, program.parents[1], show_progress=False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def ollama_environment(port):
    return os.environ | {
        "HOME": str(CACHE),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_MODELS": str(OLLAMA_MODELS),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": "1024",
    }


def start_ollama(port, models=OLLAMA_MODELS):
    server = subprocess.Popen(
        [OLLAMA, "serve"],
        env=ollama_environment(port) | {"OLLAMA_MODELS": str(models)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    while server.poll() is None:
        try:
            httpx.get(f"http://127.0.0.1:{port}/api/version", trust_env=False)
            return server
        except httpx.TransportError:
            time.sleep(0.05)
    raise RuntimeError(f"ollama serve exited with status {server.returncode}")


def import_models(weights):
    modelfile = CACHE / "Modelfile"
    modelfile.write_text(
        f'FROM {weights}\nTEMPLATE """{CHAT_TEMPLATE}"""\nPARAMETER stop <|im_end|>\n'
        "PARAMETER num_thread 1\n"  # threads spin while they wait, and crawl on a busy machine
    )
    port = free_port()
    server = start_ollama(port)
    try:
        for arguments in (["smol"], ["smol-q8", "-q", "q8_0"]):
            subprocess.run(
                [OLLAMA, "create", *arguments, "-f", modelfile],
                env=ollama_environment(port),
                check=True,
                capture_output=True,
            )
        shown = httpx.post(
            f"http://127.0.0.1:{port}/api/show", json={"model": "smol-q8"}, trust_env=False
        )
        GGUF.unlink(missing_ok=True)
        GGUF.symlink_to(re.search(r"^FROM (.+)", shown.json()["modelfile"], re.MULTILINE)[1])
    finally:
        server.terminate()
        server.wait()


def main():
    if DONE.exists():
        return
    from huggingface_hub import snapshot_download

    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        weights = pool.submit(
            snapshot_download,
            WEIGHTS,
            local_dir=CACHE / "weights",
            allow_patterns=["model.safetensors", "config.json", "token*.json", "special*.json"],
        )
        asyncio.run(install_programs())
        import_models(weights.result())
    DONE.touch()


if __name__ == "__main__":
    main()
    sys.stdout.flush()
    os._exit(0)  # rattler's threads may still be running, and can crash an orderly exit
