#!/usr/bin/env bash
set -euo pipefail
export HOME="$TEST_TMPDIR" USER="${USER:-test}" PYTHONDONTWRITEBYTECODE=1 PYTHONPATH="$PWD:$PWD/python"
exec "$LOCKSTEP_PYTHON_ENV/bin/python" -m pytest -q -p no:cacheprovider --basetemp "$TEST_TMPDIR/pytest" \
  --junitxml "$XML_OUTPUT_FILE" "$@"
