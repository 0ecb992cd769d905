"""Runs the code blocks of a page of the manual, in order, in one directory.

- `python` blocks are one program. A `text` block right after one is what it prints or, if it raises, the
  exception's message. In that text, `...` stands for anything.
- A `console` block holds commands after `$ `, each followed by what it prints.
- A block whose first line is `# file: NAME` is written to that file, and not run.
- `sh` blocks install things or call `make`, which the other steps of CI do.
"""

import doctest
import io
import linecache
import os
import re
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
SPHINX_ONLY = ("api.md", "changelog.md", "index.md")
PAGES = [ROOT / "README.md", *sorted(page for page in ROOT.glob("docs/*.md") if page.name not in SPHINX_ONLY)]


def needs_nemo(page):
    return re.search(r"^(from|import) nemo\b", page.read_text(encoding="utf-8"), re.MULTILINE) is not None


def check_page(page, directory):
    """Run the page in a process of its own, since its code may change the process."""
    result = subprocess.run(
        [sys.executable, __file__, page], cwd=directory, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr


def _expect(shown, got, where):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(shown, got, flags), (
        f"{where} shows\n{shown}\nbut gives\n{got}"
    )


def _run_python(source, shown, where):
    linecache.cache[where] = len(source), None, source.splitlines(keepends=True), where
    with redirect_stdout(io.StringIO()) as printed:
        try:
            exec(compile(source, where, "exec"), vars(sys.modules["__main__"]))  # noqa: S102
        except Exception as error:
            if shown is None:
                raise
            print(f"{type(error).__name__}: {error}")
    if shown is not None:
        _expect(shown, printed.getvalue(), where)


def _run_console(text, where):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(command, shell=True, env=os.environ | {"PATH": path}, check=False, **options)
        _expect(shown, result.stdout, f"{where}: {command}")


def run_page(page):
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    for token, after in zip(tokens, [*tokens[1:], None], strict=True):
        if token.type != "fence":
            continue
        where = f"{page.name}:{token.map[0] + 1}"
        if named := re.match(r"# file: (\S+)", token.content):
            Path(named[1]).write_text(token.content, encoding="utf-8")
        elif token.info == "python":
            _run_python(token.content, after.content if after and after.info == "text" else None, where)
        elif token.info == "console":
            _run_console(token.content, where)
        else:
            assert token.info in ("sh", "text"), f"{where}: nothing runs a block of {token.info!r}"


if __name__ == "__main__":
    # The page gets an empty `__main__` and its own directory on the path, as a user's script has.
    _this = sys.modules["__main__"]
    sys.modules["__main__"] = type(sys)("__main__")
    sys.path[0] = os.getcwd()
    run_page(Path(sys.argv[1]))
