#!/usr/bin/env bash
# Runs experiments/NAME.cfg, then both fuzzer controls on the same twins, and copies
# each results.json to experiments/results. Run it from the project's root.
set -euo pipefail
name=$1
twinfuzz run --flagfile="experiments/$name.cfg" --workdir="runs/$name-twinfuzz"
for fuzzer in none noise; do
  twinfuzz run --from="runs/$name-twinfuzz" --workdir="runs/$name-$fuzzer" --fuzzer=$fuzzer
done
for fuzzer in twinfuzz none noise; do
  python -m experiments.keep "runs/$name-$fuzzer"
done
