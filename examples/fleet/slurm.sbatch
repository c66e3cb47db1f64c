#!/bin/bash
# One build on eight machines. Everything after the file's name goes to `shardstream build`:
#
#   sbatch examples/fleet/slurm.sbatch /shared/raw /shared/train --transform prepare.py:record
#
# Submit it again to finish after a failure. --task-count below must be the size of --array.

#SBATCH --job-name=shardstream-build
#SBATCH --array=0-7
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue

# The index comes from SLURM_ARRAY_TASK_ID. `exec` lets Slurm's SIGTERM reach the build.
exec shardstream build "$@" --task-count 8 --workers "${SLURM_CPUS_PER_TASK:-1}"
