"""The check for import circles, on small crates."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/checks/check_imports.py"
CRATE = {
    "lib.rs": "mod high;\nmod low;\npub use high::High;\npub use low::{Low, Other as Renamed};",
    "high/mod.rs": "mod inner;\npub struct High(crate::Low, inner::Inner);",
    "high/inner.rs": "pub struct Inner;",
    "low.rs": "pub struct Low;\npub struct Other;",
}


@pytest.mark.parametrize(
    ("file", "addition", "is_circle"),
    [
        ("low.rs", "", False),
        ("low.rs", "use crate::high::High;", True),
        ("low.rs", "use crate::{High as Top, Renamed};", True),
        ("low.rs", "fn f(_: super::high::inner::Inner) {}", True),
        ("high/inner.rs", "use super::High;", True),
        ("high/inner.rs", "use crate::Renamed;", False),
        ("low.rs", '// crate::High\nconst TEXT: &str = "crate::High";', False),
        ("low.rs", "#[cfg(test)]\nmod tests { use crate::High; }", False),
        ("low.rs", "#[cfg(test)]\nmod tests { }\nuse crate::High;", True),
        ("low.rs", "macro_rules! a { () => {} }\nmacro_rules! b { () => { use $crate::low::a; } }", False),
        ("low.rs", "macro_rules! a { () => { use $crate::high::High; } }", True),
    ],
)
def test_only_a_circle_fails(tmp_path, file, addition, is_circle):
    (tmp_path / "high").mkdir()
    for name, code in CRATE.items():
        (tmp_path / name).write_text(code + "\n" + addition * (name == file))
    result = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stderr, file in result.stdout) == (int(is_circle), "", is_circle)
