#!/usr/bin/env bash
# Runs the suite on simulated GPUs of several kinds, each with its own order of work.
set -euo pipefail
unset TEST_PREMATURE_EXIT_FILE XML_OUTPUT_FILE # They are for one process.
export LD_LIBRARY_PATH=tests/cuda/doubles TMPDIR=/tmp
LOCKSTEP_DEVICES=cuda:2,cuda:0,cuda:1 "$1" --gtest_brief=1
LOCKSTEP_DEVICES=cuda:0 LOCKSTEP_DOUBLES_CAPABILITY=80 LOCKSTEP_DOUBLES_MAPPING=0 "$1" --gtest_brief=1
for seed in 2 3 4; do
  LOCKSTEP_DEVICES=cuda:0,cuda:1 LOCKSTEP_DOUBLES_SEED=$seed "$1" --gtest_brief=1 --gtest_filter='Memory.*:Collectives.*'
done
