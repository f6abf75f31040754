"""The provisioner's file."""

import pytest

from coordinator import ConfigurationError
from coordinator.runners.provisioner.config import load
from tests.support.command import run_inline

CLEAN = """\
[templates.small]
labels = ["linux", "gpu"]
maximum = 4
idle_timeout = 90
runner = ["app:co", "--shell"]
"""
COMMANDS = '[provider]\nkind = "command"\nstart = "up {name}"\nlist = "ls"\nstop = "down {name}"\n'


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "p.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path / "p.toml")

    return read


def test_a_file_as_people_save_or_type_it_means_the_same(read):
    for text in [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n").rstrip(),
        CLEAN.replace('["linux", "gpu"]', '"Linux, GPU"'),
        CLEAN.replace('["app:co", "--shell"]', '"app:co --shell"'),
        CLEAN.replace('["app:co", "--shell"]', '"app:co\xa0--shell"'),
        CLEAN.replace("90", '"1m30s"'),
        CLEAN + '[provider]\nkind = "Local"',
    ]:
        assert read(text) == read(CLEAN), text


def test_a_mistake_is_reported_with_its_key(read):
    for text, cause in [
        ("", "templates is missing"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN + "#" * 2**22, "over the limit"),
        (CLEAN.replace("= 4", "= four"), "not TOML.*at maximum"),
        (CLEAN.replace("maximum", "max"), "small.max is not a setting: did you mean maximum"),
        (CLEAN.replace("= 4", "= -1"), "small.maximum: should be greater"),
        (CLEAN.replace("gpu", "two words"), r"small.labels\[1\]"),
        (CLEAN.replace("90", '"soon"'), "idle_timeout: 'soon' is not a duration"),
        (CLEAN.replace("[templates.small]", "[[templates]]"), "must be a table"),
        (CLEAN.replace("small", "a--b"), "single hyphens"),
        (CLEAN + "warm = 5", "above its maximum"),
        (CLEAN.rpartition("runner")[0], "small.runner is missing"),
        (CLEAN + '[provider]\nkind = "command"', "provider.start is missing"),
        (CLEAN + '[provider]\nlist = "ls"', 'needs provider.kind = "command"'),
        (CLEAN + COMMANDS.replace("up {name}", "up {image}"), "small.vars.image is missing"),
        (CLEAN + COMMANDS.replace('"ls"', '"ls {.Names}"'), "write a brace"),
        (CLEAN + COMMANDS.replace("up {name}", "up 'x"), "provider.start.*quotation"),
        (CLEAN + "vars = {image = 'x'}", "small.vars.image has no effect"),
        (CLEAN + "env = {COORDINATOR_URL = 'x'}", "env.COORDINATOR_URL: the provisioner sets"),
        (CLEAN + "[provider]\ntimeout = 5", "provider.timeout needs provider.kind"),
    ]:
        with pytest.raises(ConfigurationError, match=cause):
            read(text)


def test_the_command_checks_a_file_and_asks_for_what_it_lacks(tmp_path):
    (file := tmp_path / "p.toml").write_text(CLEAN)
    assert "small" in run_inline(["provisioner", file, "--check"]).stdout
    assert "--url" in run_inline(["provisioner", file], 1).stderr
    assert "token" in run_inline(["provisioner", file, "--url=https://example.com"], 1).stderr
    assert "absent.toml" in run_inline(["provisioner", tmp_path / "absent.toml"], 1).stderr
    file.write_text(CLEAN + COMMANDS)
    assert "small.runner goes nowhere" in run_inline(["provisioner", file, "--check"]).stderr
