#!/usr/bin/env bash
# Create a Python 3.12 virtual environment with pip in the given folder. PYTHON picks the interpreter.
set -euo pipefail
venv=$1

if [[ -x $venv/bin/python ]]; then
  "$venv/bin/python" -m pip --version >/dev/null 2>&1 || "$venv/bin/python" -m ensurepip
  exit
fi
# Each is tried for real: a python3.12 on PATH may be a pyenv shim that does not run.
for python in ${PYTHON:+"$PYTHON"} python3.12 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python; do
  if "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null; then
    exec "$python" -m venv "$venv"
  fi
done
if command -v uv >/dev/null; then
  exec uv venv --seed --python 3.12 "$venv"
fi
echo "megatron-fp4 needs Python 3.12. Install it, or name it: make PYTHON=/path/to/python3.12" >&2
exit 1
