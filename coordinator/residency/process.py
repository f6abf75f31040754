"""Servers that the agent starts and stops, one for each model, among them llama-server.

Each runs under a warden, which kills it and its children before the agent's tenure ends. So an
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
from coordinator.residency.adapter import Adapter, RuntimeFault, Surroundings, probe
from coordinator.residency.config import (
    LlamaModel,
    LlamaSettings,
    ManagedModel,
    ProcessModel,
    ProcessSettings,
)
from coordinator.worker.supervision import Command, Launcher

log = logging.getLogger("coordinator.host")

_KEPT_OUTPUT, _KEPT_LINES = 2000, 5
_CHECKS, _BETWEEN_CHECKS = 3, 0.1


class _Runner:
    def __init__(self, model: str, command: Command, output: int) -> None:
        self.command = command
        self.ended: asyncio.Future[RuntimeFault] = asyncio.Future()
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
        story = f"{ending.interruption or ending}: {last_lines}".removesuffix(": ")
        self.ended.set_result(RuntimeFault(story, ending.status))


class Processes(Adapter):
    control = "full"

    def __init__(
        self, name: str, settings: ProcessSettings | LlamaSettings, around: Surroundings
    ) -> None:
        super().__init__(name, settings, around)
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
        self._runners: dict[str, _Runner] = {}
        self._launcher: Launcher | None = None

    def offers(self) -> list[dict[str, Any]]:
        return [
            self._offer(name, model.memory, self._url(name), {name: model.runtime_model or name})
            for name, model in self._models.items()
        ]

    def settings_of(self, model: str) -> ProcessModel:
        return self._models[model]

    async def survey(self) -> Collection[str]:
        return [model for model, runner in self._runners.items() if not runner.ended.done()]

    async def load(self, model: str) -> None:
        await self.unload(model)
        await self._tenure.held()
        runner = self._runners[model] = self._start(model)
        runner.ended.add_done_callback(lambda _: self.changed.set())
        pause = 0.01
        while not await self._is_healthy(model):
            await asyncio.wait([runner.ended], timeout=(pause := min(pause * 1.1, 0.25)))
            if runner.ended.done():
                raise runner.ended.result()

    async def unload(self, model: str) -> None:
        if (runner := self._runners.get(model)) and not runner.ended.done():
            runner.command.stop(self._host.stop_grace)
            await asyncio.shield(runner.ended)

    async def check(self, model: str) -> bool:
        for _ in range(_CHECKS):
            if model not in await self.survey():
                return False
            if await self._is_healthy(model):
                return True
            await asyncio.wait([self._runners[model].ended], timeout=_BETWEEN_CHECKS)
        await self.unload(model)
        return False

    def last_words(self, model: str) -> RuntimeFault | None:
        runner = self._runners.get(model)
        return runner.ended.result() if runner and runner.ended.done() else None

    def renewed(self) -> None:
        for runner in self._runners.values():
            if not runner.ended.done():
                runner.command.extend(self._tenure.deadline)

    async def close(self) -> None:
        await asyncio.gather(*map(self.unload, self._runners))
        if self._launcher:
            self._launcher.close()
            self._launcher = None

    def _start(self, model: str) -> _Runner:
        settings, address = self._models[model], self._host.address
        # Or a stranger on that port would pass the health check, and be sent the model's calls.
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with socket.create_server((address, settings.port or 0), family=family) as trial:
                port = self._ports[model] = trial.getsockname()[1]
        except OSError as error:
            raise RuntimeFault(f"cannot listen on {address}: {error.strerror}") from None

        def filled(text: str) -> str:
            return text.replace("{address}", address).replace("{port}", str(port))

        environment = {k: v for k, v in os.environ.items() if not k.startswith("COORDINATOR_")}
        self._launcher = self._launcher or Launcher()
        output, writer = os.pipe()
        with Path(os.devnull).open("rb") as nothing, os.fdopen(writer, "wb"):
            command = self._launcher.start(
                [filled(word) for word in settings.command],
                environment | {name: filled(value) for name, value in settings.env.items()},
                streams=(nothing.fileno(), writer, writer),
                deadline=self._tenure.deadline,
                grace=self._host.stop_grace,
                attached=False,
            )
        return _Runner(model, command, output)

    def _url(self, model: str) -> str | None:
        address, port = self._host.address, self._ports[model]
        return f"http://{f'[{address}]' if ':' in address else address}:{port}" if port else None

    async def _is_healthy(self, model: str) -> bool:
        try:
            await probe(self._http, f"{self._url(model)}{self._models[model].health}")
        except RuntimeFault:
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
