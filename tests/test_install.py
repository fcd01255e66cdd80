import subprocess
import sys
import zipfile
from pathlib import Path

from edgeexit.deploy.package import pack_wheel

ROOT = Path(__file__).parents[1]


def test_wheel_installed_alone_runs_demo_and_repacks_identically(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    script = "import edgeexit.cli as cli; print(cli.__file__); cli.main(['demo'])"
    demo = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert demo.returncode == 0, demo.stderr
    assert demo.stdout.startswith(str(tmp_path))
    metadata = next(tmp_path.glob("*.dist-info/METADATA")).read_text(encoding="utf-8")
    base_requirements = [
        line for line in metadata.splitlines() if "Requires-Dist" in line and "extra" not in line
    ]
    assert base_requirements
    assert not any("torch" in line or "onnx>" in line for line in base_requirements)

    # A copy with no checkout beside it packs the same wheel as the checkout, file for file.
    packed = tmp_path / "packed"
    packed.mkdir()
    script = "import pathlib, edgeexit.deploy.package as p; p.pack_wheel(pathlib.Path('packed'))"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    from_copy = next(packed.iterdir()).read_bytes()
    assert from_copy == pack_wheel(packed).read_bytes()
