"""Sets up .venv and runs one job in it: python dev.py demo | test | benchmark | gpu [arguments]"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
HEADLINES = "once/*", "tight-speed/*", "baseline/pgd", "evaluate/resnet20_pgd"


def python(*arguments):
    if status := subprocess.run([PYTHON, *arguments], cwd=ROOT).returncode:
        sys.exit(status)


def install(target):
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    print("Installing into .venv; the first time, torch takes a few minutes.", flush=True)
    python("-m", "pip", "install", "--quiet", "--editable", target)


def demo(*arguments):
    install(".")
    python("-m", "yoao", "demo", *arguments)


def test(*arguments):
    install(".[dev]")
    if "YOAO_DATA" in os.environ:
        python("benchmarks/peers.py")
    python("-m", "ruff", "check")
    python("-m", "ruff", "format", "--check")
    python("-m", "mypy")
    python("-c", "from importlinter.cli import lint_imports_command as lint; lint()", "--no-cache")
    # The tests' models are small, so a process for each core beats threads.
    os.environ["OMP_NUM_THREADS"] = "1"
    python("-m", "pytest", "--numprocesses=auto", "--maxprocesses=8", *arguments)


def benchmark(*arguments):
    install(".[dev]")
    python("benchmarks/run.py", *arguments)


def gpu():
    """Every feature's tests on CUDA, and with YOAO_DATA the headline benchmarks."""
    install(".[dev]")
    python("-c", "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU.')")
    python("-m", "pytest", "-k", "cuda or follows_the_model")
    if "YOAO_DATA" in os.environ:
        python("benchmarks/run.py", "--device=cuda", *HEADLINES)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (demo, test, benchmark, gpu)}
    if len(sys.argv) < 2 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    if "YOAO_DATA" in os.environ:
        os.environ["YOAO_DATA"] = str(Path(os.environ["YOAO_DATA"]).resolve())
    jobs[sys.argv[1]](*sys.argv[2:])
