#!/usr/bin/env bash
# three_seeds.sh COMMAND NAME [SEED ...] runs NAME.cfg of this folder, scores its
# hardened model with the standard suite, and keeps the results. Run it from the
# project's root.
set -euo pipefail
command=$1 name=$2
shift 2
for seed in ${*:-0 1 2}; do
  workdir="runs/$name-$seed"
  twinfuzz "$command" --flagfile="experiments/configs/$name.cfg" --seed="$seed" --workdir="$workdir"
  twinfuzz evaluate --suite=standard --workdir="$workdir" --model="$workdir/models/hardened"
  python -m experiments.keep "$workdir"
done
