#!/bin/sh
# XTRA at reduced scale: Assault from two shooters, against the same network from scratch. See docs/results.md.
# Run it from the top of the checkout. Run again, it carries on.
set -eu
runs=runs/transfer
train() {
    name=$1
    shift
    python train.py --preset small --target-every 400 --out "$runs/$name" "$@"
}

for game in Pooyan Seaquest; do
    train "$game-source" --game $game --as-source --steps 64000 --updates 12000 --snapshots 4
    python eval.py "$runs/$game-source" --collect "$runs/$game-dataset" --dataset-steps 64000
    train "$game-teacher" --offline "$runs/$game-dataset" --updates 6000 --reanalysed-share 0.5
done
train student --offline "$runs"/*-dataset --teachers "$runs"/*-teacher --updates 6000

target="--game Assault --steps 16000 --updates 2500"
for seed in 0 1 2; do
    train "Assault-xtra-s$seed" $target --seed $seed --xtra --pretrained "$runs/student"
    train "Assault-scratch-s$seed" $target --seed $seed --all-actions
done
