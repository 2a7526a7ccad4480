#!/usr/bin/env bash
# Runs the suite on simulated GPUs of several kinds, each with its own order of work.
set -euo pipefail
suite=$1 report=$XML_OUTPUT_FILE
unset TEST_PREMATURE_EXIT_FILE XML_OUTPUT_FILE # They are for one process.
export LD_LIBRARY_PATH=tests/cuda/doubles TMPDIR=/tmp

run() {
  "$suite" --gtest_brief=1 --gtest_output="xml:$TEST_TMPDIR/run.xml" "$@"
  # GoogleTest succeeds when a filter selects nothing.
  grep -q '<testcase ' "$TEST_TMPDIR/run.xml"
  grep -vE '^<(\?xml|/?testsuites)' "$TEST_TMPDIR/run.xml" >>"$TEST_TMPDIR/suites.xml"
}

LOCKSTEP_DEVICES=cuda:2,cuda:0,cuda:1 run
LOCKSTEP_DEVICES=cuda:0 LOCKSTEP_DOUBLES_CAPABILITY=80 LOCKSTEP_DOUBLES_MAPPING=0 run
LOCKSTEP_DEVICES=cuda:0,cuda:1,cuda:2,cuda:3 run --gtest_filter='Mesh.*:-Mesh.HasAllDevices*'
LOCKSTEP_DEVICES=cuda:0,cuda:1 LOCKSTEP_DOUBLES_PEERS=0 run --gtest_filter='Memory.*'
LOCKSTEP_DEVICES=cuda:0,cuda:1 LOCKSTEP_DOUBLES_NCCL=22105 run --gtest_filter='Collectives.*'
LOCKSTEP_DEVICES=cuda:0 LOCKSTEP_DOUBLES_CAPABILITY=86 run --gtest_filter='Attention.CausalAtEachWidth'
for when in plans calls epilogues; do
  LOCKSTEP_DEVICES=cuda:0 LOCKSTEP_DOUBLES_REFUSE=$when run --gtest_filter='*Library.*/bfloat16:Epilogues.*:*UsualLength'
done
for seed in 2 3 4; do
  LOCKSTEP_DEVICES=cuda:0,cuda:1 LOCKSTEP_DOUBLES_SEED=$seed run --gtest_filter='Memory.*:Collectives.*'
done
echo "<testsuites>$(<"$TEST_TMPDIR/suites.xml")</testsuites>" >"$report"
