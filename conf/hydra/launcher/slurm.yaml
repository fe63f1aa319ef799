# One Slurm job for each run of a sweep, with one GPU. See docs/sweeps.md.
defaults:
  - submitit_slurm

name: dynens
gpus_per_node: 1
cpus_per_task: 1  # enough for a method; raise it for jobs that fit learners
mem_gb: 16
timeout_min: 120
max_num_timeout: 10  # the maximum number of requeues after a timeout
additional_parameters:
  requeue: true  # even on a cluster where that is not the default
setup:  # some versions of srun do not inherit cpus_per_task. Keep this line if you add your own
  - export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
