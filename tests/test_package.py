import ast
import os
import subprocess
import sys
import zipfile
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

from support import PINNED, REPO, write_set

EXTRAS = {
    "pretrained",
    "transfer",
    "routing",
    "speedrun",
    "accelerate",
    "sweep",
    "export",
    "datasets",
    "audit",
    "threshold",
    "serve",
    "commands",
}


def test_a_wheel_does_the_main_job_outside_the_checkout():
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", "dist", REPO], check=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name} == {"quickvit"}
        wheel.extractall("site")

    def python(*args):
        env = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
        return subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)

    def quickvit(*args):
        code = "from quickvit.commands import installed as i; assert 'site' in i.SCRIPTS.parts; i.main()"
        return python("-c", code, *args)

    write_set("data")
    assert quickvit("init").returncode == 0
    with open("config.py", "a") as config:
        config.writelines(f"{name} = {value!r}\n" for name, value in PINNED.items())
    assert "already exists" in quickvit("init").stderr
    assert quickvit("train", "--config", "config.py", "--epochs", "6").returncode == 0
    assert Path("weights/report.html").exists()
    assert quickvit("infer", "data/val/dog/0.jpg").stdout.startswith("data/val/dog/0.jpg: dog")

    notebook = """import quickvit; assert "site" in quickvit.__file__
classifier = quickvit.train(data_dir="data", config="config.py", epochs=6)
print(classifier.predict(open("data/val/dog/0.jpg", "rb")).label, classifier.embed(["data/val/cat/0.jpg"]).shape)"""
    assert python("-c", notebook).stdout.endswith("dog (1, 16)\n")


def imports():
    """Each module's imports from this package, wherever in the file they stand."""
    source = REPO / "src"
    paths = {".".join(path.relative_to(source).with_suffix("").parts): path for path in source.rglob("*.py")}
    found = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        found[module] = names & paths.keys()
    return found


def package(module):
    return module.split(".")[1]


def test_the_core_never_imports_an_extra():
    found = imports()
    assert {package(module) for module in found} > EXTRAS
    for module, others in found.items():
        if package(module) not in EXTRAS | {"__init__"}:  # which only gathers the public names
            assert not {package(other) for other in others} & EXTRAS, module


def test_no_modules_and_no_packages_import_each_other():
    modules, packages = imports(), defaultdict(set)
    for module, others in modules.items():
        packages[package(module)] |= {package(other) for other in others} - {package(module)}
    for graph in (modules, packages):
        assert len(list(TopologicalSorter(graph).static_order())) == len(graph)  # a cycle raises an error that names it


def test_the_plain_model_and_the_loop_know_nothing_of_what_wraps_them():
    found = imports()
    assert not any("tokens" in name for name in found["quickvit.model.layers"] | found["quickvit.model.vit"])
    assert not found["quickvit.training.loop"] & {"quickvit.training.execution", "quickvit.training.parallel"}
