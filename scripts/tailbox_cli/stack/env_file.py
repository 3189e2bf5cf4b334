"""Writing the stack's settings into ./.env without losing what the user keeps there."""

import io
from pathlib import Path

from dotenv.parser import parse_stream

from tailbox_cli.stack.state import write_private_file


def update_env_file(path: Path, previous_values: dict[str, str], values: dict[str, str]) -> list[str]:
    """Replace `previous_values` with `values`. Returns the names of the user's entries that were commented out."""
    text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    kept_lines, commented_names = [], []
    for entry in parse_stream(io.StringIO(text)):
        name, original = entry.key or "", entry.original.string
        if entry.value is not None and entry.value in (previous_values.get(name), values.get(name)):
            continue
        if name in values:
            commented_names.append(name)
            original = "".join(f"# {line}\n" for line in original.strip().splitlines())
        kept_lines.append(original if original.endswith("\n") else original + "\n")
    if content := "".join(kept_lines) + "".join(f"{name}={value}\n" for name, value in values.items()):
        write_private_file(path.resolve(), content)
    else:
        path.unlink(missing_ok=True)
    return commented_names
