"""The structure of the source: import order, library boundaries and private members."""

import ast
import re
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE_ORDER = [
    *("errors", "names", "memory", "files", "progress"),
    *("engines", "config", "policy", "bundle", "embedded", "data", "estimators", "runtime"),
    *("camera", "power", "storage", "service", "benchmark", "deploy"),
    *("graph", "cascade", "training", "export"),
    *("", "cli", "__main__"),  # "" is edgeexit/__init__.py
]
# A single leading underscore is no mark of privacy in these names of the standard library.
PUBLIC_NAMES = {"_asdict", "_exit", "_fields", "_make", "_replace"}


@cache
def parse_modules(directory):
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_bytes()
        )
        for path in (ROOT / directory).rglob("*.py")
    }


@cache
def collect_imports():
    """Return each module's imports, including those in functions and for type checking."""
    modules = parse_modules("edgeexit")
    imports = {name: set() for name in modules}
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                imports[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                targets = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[name] |= {t if t in modules else node.module for t in targets}
    return imports


def get_package(module):
    return module.partition(".")[2].partition(".")[0]


def find_importers(*libraries):
    return {
        module
        for module, targets in collect_imports().items()
        if any(target.partition(".")[0] in libraries for target in targets)
    }


def find_private_names(tree):
    """Yield the private names that `tree` imports, accesses or passes to a patching function."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            names = [node.attr]
        elif isinstance(node, ast.alias):
            names = node.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            names = node.module.split(".")
        elif isinstance(node, ast.Call) and re.search("attr$|patch", ast.unparse(node.func)):
            texts = (str(arg.value) for arg in node.args if isinstance(arg, ast.Constant))
            names = [name for text in texts for name in text.split(".")]
        yield from (n for n in names if re.match("_[A-Za-z]", n) and n not in PUBLIC_NAMES)


def test_imports_follow_the_package_order():
    assert {get_package(module) for module in collect_imports()} == set(PACKAGE_ORDER)
    assert not [
        f"{module} imports {target}"
        for module, targets in collect_imports().items()
        for target in targets & collect_imports().keys()
        if PACKAGE_ORDER.index(get_package(target)) > PACKAGE_ORDER.index(get_package(module))
    ]


def test_imports_have_no_cycle():
    modules = set(TopologicalSorter(collect_imports()).static_order())  # raises CycleError
    assert "edgeexit.service.loop" in modules


def test_training_libraries_are_not_imported_by_device_packages():
    importers = find_importers("torch", "timm", "onnx", "onnx_ir", "onnxscript", "scipy")
    assert set(map(get_package, importers)) == {"graph", "cascade", "training", "export"}


def test_onnxruntime_is_imported_by_one_device_module():
    importers = {m for m in find_importers("onnxruntime") if get_package(m) != "graph"}
    assert importers == {"edgeexit.engines.onnxruntime"}


def test_policy_and_estimators_import_no_engine_or_bundle():
    packages = {
        get_package(target)
        for module, targets in collect_imports().items()
        for target in targets & collect_imports().keys()
        if get_package(module) in ("policy", "estimators")
    }
    assert packages <= {"errors", "names", "progress", "config", "policy"}


@pytest.mark.parametrize("directory", ["tests", "bench", "export"])
def test_code_outside_the_package_uses_no_private_member(directory):
    modules = parse_modules(directory).items()
    assert not {f"{module}: {n}" for module, tree in modules for n in find_private_names(tree)}


@pytest.mark.parametrize(
    "source", ["from a import _b", "a._b = 1", "monkeypatch.setattr(a, '_b', 1)", "patch('a._b')"]
)
def test_find_private_names_detects_each_kind_of_access(source):
    assert list(find_private_names(ast.parse(source))) == ["_b"]


@pytest.mark.parametrize(
    ("arguments", "excluded"),
    [
        (["--help"], {"numpy", "cv2", "onnxruntime", "ai_edge_litert"}),
        (["demo"], {"torch", "onnx", "onnxruntime", "PIL"}),
    ],
)
def test_command_does_not_import_unneeded_libraries(arguments, excluded):
    command = [sys.executable, "-X", "importtime", "-m", "edgeexit", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rsplit("|", 1)[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & excluded
