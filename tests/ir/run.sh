#!/usr/bin/env bash
# Runs the `// RUN:` lines of one test file. In them %s is the file and %t a scratch path, and
# lockstep-opt and LLVM's test tools (FileCheck, not) are on the PATH.
set -euo pipefail

file=$1
PATH="$(realpath "$(dirname "$LOCKSTEP_OPT")"):$LOCKSTEP_CPP_ENV/libexec/llvm:$PATH"

mapfile -t commands < <(sed -n 's|^// RUN: ||p' "$file")
if ((${#commands[@]} == 0)); then
  echo "$file has no RUN line" >&2
  exit 1
fi
for command in "${commands[@]}"; do
  command=${command//%s/"$file"}
  command=${command//%t/"$TEST_TMPDIR/scratch"}
  echo "+ $command"
  bash -o pipefail -c "$command"
done
