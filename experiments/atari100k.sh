#!/usr/bin/env bash
# One run of the Atari 100k benchmark: task i is game i % 26 with seed i / 26. Arguments go to train.py.
# Submit it from the checkout, with its environment active. docs/runs.md has the commands.
#SBATCH --job-name=atari100k
#SBATCH --array=0-155
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --time=2:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u
games=(Alien Amidar Assault Asterix BankHeist BattleZone Boxing Breakout ChopperCommand CrazyClimber DemonAttack Freeway
  Frostbite Gopher Hero Jamesbond Kangaroo Krull KungFuMaster MsPacman Pong PrivateEye Qbert RoadRunner Seaquest UpNDown)
task=${SLURM_ARRAY_TASK_ID:?is not set: submit this with sbatch, or set it to the number of a task}

late=
trap 'late=yes; kill -TERM $!' USR1  # the allocation is nearly over
trap 'kill -TERM $!' TERM INT        # cancelled, or preempted, in which case Slurm requeues it
python train.py --game "${games[task % 26]}" --seed $((task / 26)) "$@" &
while kill -0 $! 2>/dev/null; do wait $!; done  # a signal ends the wait while the run is still saving
wait $!
status=$?
if [[ $late && $status == 143 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
