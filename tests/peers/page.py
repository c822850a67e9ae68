"""Runs the example that opens a page of the manual, as written: page.py NEARSIDE PAGE [--all]

The example is the section that holds the page's first code block; with --all, every block.
- A block whose first line is a comment with only a file name, `# nearside.yaml`, is saved so.
- `sh` blocks run in one shell, among copies of `config`, `deploy` and `examples`, and must succeed.
- After a line that ends in `&`, the next waits until that command has printed "ready", or a `curl`
  command to try.
- A line that ends in `# prints: TEXT` must print TEXT at its first run.
- One that ends in `# soon prints: TEXT` is run again until it does.

It all happens in a network and a process namespace of its own, so the ports are the page's.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")
PRELUDE = r"""set -e
ip link set lo up
pip() { :; }
cargo() { [[ $1 == run ]] || return 0; while [[ $1 != -- ]]; do shift; done; nearside "${@:2}"; }
fail() { echo "FAILED: $1"; tail -n 20 "$SCRATCH"/*.out; exit 1; }
await_ready() {
    until grep -qsiwE 'ready|curl' "$1"; do
        kill -0 $! || fail "$2 ended before it was ready"
        sleep 0.05
    done
}
expect() {
    for _ in $(seq "$1"); do
        eval "$2" >"$SCRATCH/said.out" 2>&1 || true
        grep -qF -- "$3" "$SCRATCH/said.out" && return
        sleep 0.2
    done
    fail "$2 did not print $3"
}
"""


def opening(text):
    first = BLOCK.search(text)
    assert first, "the page has no example"
    end = text.find("\n## ", first.end())
    return text if end < 0 else text[:end]


def translate(line, number):
    checked = re.fullmatch(r"(.*?)\s+# (soon )?prints: (.*)", line, re.S)
    if checked:
        command, is_repeated, wanted = checked.groups()
        return f"expect {150 if is_repeated else 1} {shlex.quote(command)} {shlex.quote(wanted)}"
    background = re.fullmatch(r"(.*[^&])&(\s+#.*)?", line, re.S)
    if background:
        command, log = background[1], f'"$SCRATCH/{number}.out"'
        return f"{command} >{log} 2>&1 &\nawait_ready {log} {shlex.quote(command)}"
    return line


def script_of(text):
    lines = []
    for language, body in BLOCK.findall(text):
        if name := FILE_NAME.match(body):
            lines.append(f"printf %s {shlex.quote(body)} >{name[1]}")
        elif language == "sh":
            for line in body.replace("\\\n", " ").splitlines():
                lines.append(translate(line, len(lines)))
    assert any(line.startswith("expect ") for line in lines), "the example checks nothing"
    return PRELUDE + "\n".join(lines)


def main(binary, page, *flags):
    whole = Path(page).read_text()
    text = whole if "--all" in flags else opening(whole)
    unused = [body for _, body in BLOCK.findall(whole[len(text) :]) if FILE_NAME.match(body)]
    assert not unused, f"a named file that no test runs: {unused}"
    with tempfile.TemporaryDirectory() as scratch:
        checkout = Path(scratch, "checkout")
        for directory in ["config", "deploy", "examples"]:
            shutil.copytree(ROOT / directory, checkout / directory)
        Path(scratch, "nearside").symlink_to(Path(binary).resolve())
        kept = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
        environment = kept | {"PATH": f"{scratch}:{os.environ['PATH']}", "SCRATCH": scratch}
        apart = ["--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
        command = ["unshare", *apart, "bash", "-c", script_of(text)]
        return subprocess.run(command, cwd=checkout, env=environment, timeout=110).returncode


sys.exit(main(*sys.argv[1:]))
