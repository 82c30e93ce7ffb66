"""Every `octavo` command line in the manual, and in the last release's, is accepted."""

import re
import shlex

import pytest

from octavo.cli import COMMANDS
from tests.docs.test_python_examples import PAGES, ROOT


def command_lines(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), flags=re.DOTALL | re.MULTILINE)
    text = re.sub(r"\\\n|(?<=,)\n", " ", "".join(blocks))  # a line of JSON continues after a comma
    return re.findall(r"^octavo (.*?)(?: 2?>.*| &)?$", re.sub(r"\$\(.*?\)", "2030-01", text), flags=re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if command_lines(page)])
def test_the_flags_are_accepted(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuned.yaml").write_text("model: some/model\n")
    for line in command_lines(page):
        words = shlex.split(re.sub(r"\$(\w+)", r"\1", line), comments=True)
        [command] = [each for each in COMMANDS if each.name.split() in (words[:1], words[:2])]
        assert not command.read(words[len(command.name.split()) :]).problems, line
