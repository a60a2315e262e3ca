#!/bin/sh
# One job with four GPUs runs six steps. Those that find no GPU free wait, and start the moment that one is.
set -eu
directory=$(mktemp -d)
trap 'batchyard down --dir "$directory"; rm -rf "$directory"' EXIT
eval "$(batchyard up --dir "$directory" --nodes 2 --cpus 4 --gpus 2)"
cd "$directory"

cat > job.sh <<'SCRIPT'
#!/bin/sh
#SBATCH --job-name=sweep --nodes=2 --ntasks=4 --gpus=4 --cpus-per-gpu=1 --output=sweep.out
for rate in 1 2 3 4 5 6; do
  srun --quiet --nodes=1 --ntasks=1 --gpus=1 --job-name="rate-$rate" \
    sh -c 'echo "$(date +%T) step $SLURM_STEP_ID has GPU $CUDA_VISIBLE_DEVICES of $SLURMD_NODENAME"; sleep 2' &
done
wait
SCRIPT

show() { printf '\n$ %s\n' "$*"; "$@"; }
show sinfo --Node --format='%10N %6c %G'
show cat job.sh
show sbatch --wait job.sh
show cat sweep.out
show sacct --format=JobID,JobName,State,Start,Elapsed,NodeList,AllocTRES%30
