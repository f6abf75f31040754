"""Servers that the agent starts and stops, one for each model, among them llama-server.

Each runs under a watchdog, which kills it and its children before the agent's lease ends. So an
agent that is killed, frozen or cut off leaves nothing in memory for its successor to find.
"""

import asyncio
import codecs
import contextlib
import logging
import os
import shutil
import socket
from collections.abc import Collection
from pathlib import Path
from typing import Any

from coordinator.errors import ConfigurationError
from coordinator.process.supervision import Command, Launcher
from coordinator.residency.adapter import Adapter, AgentContext, RuntimeFailure, check_health
from coordinator.residency.config import (
    LlamaModel,
    LlamaSettings,
    ManagedModel,
    ProcessModel,
    ProcessSettings,
)

log = logging.getLogger("coordinator.host")

_KEPT_OUTPUT, _KEPT_LINES = 2000, 5
_HEALTH_CHECKS, _BETWEEN_CHECKS = 3, 0.1


class _Server:
    def __init__(self, model: str, command: Command, output: int) -> None:
        self.command = command
        self.ended: asyncio.Future[RuntimeFailure] = asyncio.Future()
        self._model = model
        self._output = output
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._last_output = ""
        os.set_blocking(output, False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(output, self._read)
        self._loop.add_reader(command.fileno(), self._end)

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if not (data := os.read(self._output, 1 << 16)):
                self._loop.remove_reader(self._output)
            text = self._decode(data)
            self._last_output = (self._last_output + text)[-_KEPT_OUTPUT:]
            for line in text.splitlines():
                log.debug("%s: %s", self._model, line)

    def _end(self) -> None:
        self._read()
        self._loop.remove_reader(self._output)
        self._loop.remove_reader(self.command.fileno())
        ending = self.command.wait()
        self.command.close()
        os.close(self._output)
        last_lines = "\n".join(self._last_output.strip().splitlines()[-_KEPT_LINES:])
        message = f"{ending.interruption or ending}: {last_lines}".removesuffix(": ")
        self.ended.set_result(RuntimeFailure(message, ending.status))


class Processes(Adapter):
    control = "full"

    def __init__(
        self, name: str, settings: ProcessSettings | LlamaSettings, context: AgentContext
    ) -> None:
        super().__init__(name, settings, context)
        if isinstance(settings, LlamaSettings):
            self._models = {
                model: _llama_server(settings, model, given)
                for model, given in settings.models.items()
            }
        else:
            self._models = settings.models
        for model, given in self._models.items():
            if not shutil.which(given.command[0], path=given.env.get("PATH")):
                raise ConfigurationError(f"model {model}: {given.command[0]}: command not found")
        self._ports = {model: given.port for model, given in self._models.items()}
        self._servers: dict[str, _Server] = {}
        self._launcher: Launcher | None = None

    def declarations(self) -> list[dict[str, Any]]:
        declarations = [
            self._declare(name, model.memory, self._url(name), {name: model.runtime_model or name})
            for name, model in self._models.items()
        ]
        if isinstance(self.settings, LlamaSettings):
            for each in declarations:
                details = {"context_length": self.settings.models[each["name"]].context}
                each["details"] = dict.fromkeys(each["names"], details)
        return declarations

    def settings_of(self, model: str) -> ProcessModel:
        return self._models[model]

    async def loaded_models(self) -> Collection[str]:
        return [model for model, server in self._servers.items() if not server.ended.done()]

    async def load(self, model: str) -> None:
        await self.unload(model)
        await self._lease.wait_until_held()
        server = self._servers[model] = self._start(model)
        server.ended.add_done_callback(lambda _: self.changed.set())
        pause = 0.01
        while not await self._is_healthy(model):
            await asyncio.wait([server.ended], timeout=(pause := min(pause * 1.1, 0.25)))
            if server.ended.done():
                raise server.ended.result()

    async def unload(self, model: str) -> None:
        if (server := self._servers.get(model)) and not server.ended.done():
            server.command.stop(self._host.stop_grace)
            await asyncio.shield(server.ended)

    async def check(self, model: str) -> bool:
        for _ in range(_HEALTH_CHECKS):
            if model not in await self.loaded_models():
                return False
            if await self._is_healthy(model):
                return True
            await asyncio.wait([self._servers[model].ended], timeout=_BETWEEN_CHECKS)
        await self.unload(model)
        return False

    def exit_error(self, model: str) -> RuntimeFailure | None:
        server = self._servers.get(model)
        return server.ended.result() if server and server.ended.done() else None

    def on_lease_extended(self) -> None:
        for server in self._servers.values():
            if not server.ended.done():
                server.command.extend(self._lease.deadline)

    async def close(self) -> None:
        await asyncio.gather(*map(self.unload, self._servers))
        if self._launcher:
            self._launcher.close()
            self._launcher = None

    def _start(self, model: str) -> _Server:
        settings, address = self._models[model], self._host.address
        # The port must be free, or another program would pass the health check and get the calls.
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with socket.create_server((address, settings.port or 0), family=family) as trial:
                port = self._ports[model] = trial.getsockname()[1]
        except OSError as error:
            raise RuntimeFailure(f"cannot listen on {address}: {error.strerror}") from None

        def fill_in(text: str) -> str:
            return text.replace("{address}", address).replace("{port}", str(port))

        environment = {k: v for k, v in os.environ.items() if not k.startswith("COORDINATOR_")}
        self._launcher = self._launcher or Launcher()
        output, writer = os.pipe()
        with Path(os.devnull).open("rb") as nothing, os.fdopen(writer, "wb"):
            command = self._launcher.start(
                [fill_in(word) for word in settings.command],
                environment | {name: fill_in(value) for name, value in settings.env.items()},
                streams=(nothing.fileno(), writer, writer),
                deadline=self._lease.deadline,
                grace=self._host.stop_grace,
                foreground=False,
            )
        return _Server(model, command, output)

    def _url(self, model: str) -> str | None:
        address, port = self._host.address, self._ports[model]
        return f"http://{f'[{address}]' if ':' in address else address}:{port}" if port else None

    async def _is_healthy(self, model: str) -> bool:
        try:
            await check_health(self._http, f"{self._url(model)}{self._models[model].health}")
        except RuntimeFailure:
            return False
        return True


def _llama_server(runtime: LlamaSettings, name: str, model: LlamaModel) -> ProcessModel:
    file = Path(model.file).expanduser()
    if not file.is_file():
        raise ConfigurationError(f"model {name}: there is no file {file}")
    slots = model.parallel or runtime.parallel
    command = [
        runtime.program,
        *("--model", str(file), "--alias", name, "--host", "{address}", "--port", "{port}"),
        # It divides the context among its slots.
        *("--parallel", str(slots), "--ctx-size", str(model.context * slots)),
        # Its prompt cache would otherwise grow to 8 GiB beyond the model's declared memory.
        *("--cache-ram", "0", "--offline", *model.args),
    ]
    return ProcessModel(
        command=command,
        **model.model_dump(include=set(ManagedModel.model_fields), exclude_none=True),
    )
