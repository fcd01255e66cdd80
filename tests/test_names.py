import os
import subprocess
import sys
from pathlib import Path

from edgeexit.names import to_printable


def test_normalize_name_in_ascii_locale_composes_accents():
    code = r"from edgeexit.names import normalize_name; print(ascii(normalize_name('cafe\u0301')))"
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[1], env=os.environ | ascii_only
    )
    assert output.strip() == rb"'caf\xe9'"


def test_to_printable_undecodable_file_name_gives_valid_text():
    assert to_printable(os.fsdecode(b"caf\xe9.jpg")) == "caf\ufffd.jpg"
