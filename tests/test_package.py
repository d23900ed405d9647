import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from support import PINNED, REPO, write_set

LAYERS = [["commands"], ["training", "analysis"], ["inference", "checkpoint"], ["model", "tokens", "data"]]
LAYERS += [["runtime", "settings"], ["messages", "files", "resize"]]


def test_a_wheel_does_the_main_job_outside_the_checkout():
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", REPO], check=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"quickvit"}
        wheel.extractall("site")

    def quickvit(*args):
        code = "from quickvit.commands import installed as i; assert 'site' in i.SCRIPTS.parts; i.main()"
        env = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
        return subprocess.run([sys.executable, "-c", code, *args], env=env, capture_output=True, text=True)

    write_set("data")
    assert quickvit("init").returncode == 0
    with open("config.py", "a") as config:
        config.writelines(f"{name} = {value!r}\n" for name, value in PINNED.items())
    assert "already exists" in quickvit("init").stderr
    assert quickvit("train", "--config", "config.py", "--epochs", "6").returncode == 0
    assert Path("weights/report.html").exists()
    assert quickvit("infer", "data/val/dog/0.jpg").stdout.startswith("data/val/dog/0.jpg: dog")


def test_imports_point_one_way():
    height = {name: -index for index, names in enumerate(LAYERS) for name in names}
    package = REPO / "src/quickvit"
    for path in package.rglob("*.py"):
        if (own := path.relative_to(package).parts[0].removesuffix(".py")) == "__init__":
            continue
        modules = [node.module for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        for other in (module.split(".")[1] for module in modules if module.startswith("quickvit.")):
            assert height[other] <= height[own] and {own, other} != {"model", "data"}, f"{path} imports {other}"
