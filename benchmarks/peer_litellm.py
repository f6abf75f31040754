"""LiteLLM's proxy before one runtime, at its quickest: no database, no limits, one key.

It has an environment of its own, which `make bench` makes. It fetches nothing and reports nothing.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

BIN = Path(sys.prefix, "litellm/bin")
KEY = "sk-benchmark-0123456789abcdef0123456789abcdef"
LOCAL = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"


def version() -> str:
    program = "from importlib.metadata import version; print(version('litellm'))"
    return subprocess.check_output([BIN / "python", "-c", program], text=True).strip()


def start(folder: Path, port: int, model: str, url: str) -> subprocess.Popen[bytes]:
    upstream = {"model": f"openai/{model}", "api_base": url, "api_key": "none"}
    settings = {
        "model_list": [{"model_name": model, "litellm_params": upstream}],
        "general_settings": {"master_key": KEY},
        "litellm_settings": {"telemetry": False},
    }
    (file := folder / "litellm.yaml").write_text(json.dumps(settings))
    quiet = {f"LITELLM_LOCAL_{name}": "True" for name in LOCAL.split()}
    quiet |= {"LITELLM_TELEMETRY_DISABLED": "true", "DISABLE_ADMIN_UI": "True"}
    return subprocess.Popen(
        [BIN / "litellm", "--config", file, "--host", "127.0.0.1", "--port", str(port)],
        env=os.environ | quiet | {"LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
