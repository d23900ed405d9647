"""All that needs a GPU, in under nine minutes and with no network: the CUDA tests, training against timm, and latency.

It writes gpu-check.md, which holds no path and no photo.
"""

import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from harness import HERE, REPO

from quickvit.data.parallel import core_count
from quickvit.devices import choose_device
from quickvit.messages import UserError

TOTAL_SECONDS = 510
TESTS: list[object] = ["-m", "pytest", "-q", "-m", "cuda", "--tb=line", "--show-capture=no", "--disable-warnings"]
TESTS += ["tests/test_graphs.py", "tests/test_cuda.py"]  # the slow ones last
# Each part's command, and the seconds from the start by which it must end. One that ends early leaves the next more.
PARTS: dict[str, tuple[list[object], int]] = {
    "CUDA tests": (TESTS, 180),
    "One photo": ([HERE / "infer.py", "--latency"], 260),
    "Training": ([HERE / "train.py"], TOTAL_SECONDS),
}
SHOWN_LINES = 24


def run_part(command: list[object], seconds: float) -> tuple[str, bool]:
    """What it printed, and whether it ended well. A part that runs out of time keeps what it has printed so far."""
    with tempfile.TemporaryFile("w+", errors="replace") as out, tempfile.TemporaryFile("w+", errors="replace") as err:
        process = psutil.Popen([sys.executable, "-u", *map(str, command)], stdout=out, stderr=err, cwd=REPO)
        try:
            status = process.wait(seconds)
        except psutil.TimeoutExpired:
            status, family = None, [*process.children(recursive=True), process]
            with suppress(ValueError, psutil.TimeoutExpired):  # Windows has no such signal
                process.send_signal(signal.SIGINT)  # pytest then lists what has failed so far
                process.wait(5)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        out.seek(0)
        err.seek(0)
        lines = out.read().strip().splitlines()[-SHOWN_LINES:]
        if status != 0:
            lines += ["Stopped: it ran out of time."] if status is None else err.read().strip().splitlines()[-3:]
    text = "\n".join(lines)
    for private in (REPO, Path(sys.prefix), Path(tempfile.gettempdir()), Path.home()):
        text = text.replace(str(private), "...")
    return text, status == 0


def main() -> None:
    started = time.monotonic()
    try:
        choose_device("cuda")
    except UserError as error:
        sys.exit(f"error: {error}")
    driver = subprocess.getoutput("nvidia-smi --query-gpu=driver_version --format=csv,noheader --id=0")
    page = [
        "# quickvit GPU check",
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, driver {driver}, {core_count()} cores, "
        f"{platform.system()}, Python {platform.python_version()}, torch {torch.__version__}",
    ]
    print(page[1], flush=True)
    all_passed = True
    for title, (command, deadline) in PARTS.items():
        print(f"\n{title}...", flush=True)
        text, passed = run_part(command, started + deadline - time.monotonic())
        print(text, flush=True)
        page += [f"## {title}", f"```\n{text}\n```"]
        all_passed &= passed
    page.append(f"The check took {time.monotonic() - started:.0f} s.")
    Path("gpu-check.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")
    print(f"\n{page[-1]} Its results are in gpu-check.md.")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
