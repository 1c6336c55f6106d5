"""Print the tables of docs/configuration.md from the config classes."""

import json
from pathlib import Path

from megatron_fp4 import Config


def reference_tables() -> str:
    lines = []
    for section, values in Config():
        if section == "tasks":  # docs/tasks.md describes it.
            continue
        lines += [f"### {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in type(values).model_fields.items():
            default = getattr(values, key)
            shown = default if isinstance(default, str | Path) else json.dumps(default)
            lines.append(f"| `{section}.{key}` | `{shown}` | {field.description} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_tables(), end="")
