"""The provider that runs the operator's own start, list and stop commands."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence

from coordinator.credentials import without_credentials
from coordinator.runners.provisioner import config
from coordinator.runners.provisioner.providers import Launch, ProviderError, ProviderTimeout

_MAX_LIST_BYTES = 16 << 20
_QUOTED_BYTES = 400


class CommandProvider:
    exact = False

    def __init__(self, settings: config.Provider, prefix: str) -> None:
        self.interval = settings.interval or 2.0
        self.list_delay = settings.list_delay
        self._settings = settings
        self._prefix = prefix

    async def start(self, launch: Launch) -> None:
        # A command such as sbatch hands its whole environment to the machine.
        environment = {**without_credentials(), **launch.environment}
        await self._run("start", launch.expand(self._settings.start or ()), environment)

    async def list(self) -> set[str]:
        argv = [part.format(prefix=self._prefix) for part in self._settings.list or ()]
        return set((await self._run("list", argv, os.environ)).split())

    async def stop(self, name: str) -> None:
        argv = [part.format(prefix=self._prefix, name=name) for part in self._settings.stop or ()]
        await self._run("stop", argv, os.environ)

    async def remove(self, name: str) -> None:
        # A machine that has halted may still cost money. Most have gone, and then this fails.
        with contextlib.suppress(ProviderError):
            await self.stop(name)

    def log_of(self, name: str) -> str:
        return "its log at the provider"

    def close(self) -> None:
        pass

    async def _run(self, action: str, argv: Sequence[str], variables: Mapping[str, str]) -> str:
        # Files and not pipes, which a machine started in the background would keep open.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            try:
                process = await asyncio.create_subprocess_exec(
                    *argv,
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=output,
                    stderr=errors,
                    env=variables,
                    start_new_session=True,
                )
            except OSError as error:
                raise ProviderError(f"provider.{action}: {argv[0]}: {error.strerror}") from None
            try:
                async with asyncio.timeout(self._settings.timeout):
                    status = await process.wait()
            except TimeoutError:
                raise ProviderTimeout(
                    f"provider.{action} ran longer than {self._settings.timeout:g} s"
                ) from None
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    await process.wait()
            if status:
                errors.seek(0)
                text = errors.read(_MAX_LIST_BYTES).decode(errors="replace")
                if secret := variables.get("COORDINATOR_BOOTSTRAP_TOKEN"):
                    text = text.replace(secret, "***")
                tail = " ".join(text.split())[-_QUOTED_BYTES:]
                raise ProviderError(
                    f"provider.{action} exited with status {status}: {tail or 'no message'}"
                )
            output.seek(0)
            data = output.read(_MAX_LIST_BYTES + 1)
            if action == "list" and len(data) > _MAX_LIST_BYTES:
                raise ProviderError(f"provider.list printed over {_MAX_LIST_BYTES:,} bytes")
            return data.decode(errors="replace")
