# A cluster file to copy and fill in with your site's SLURM settings.
# cluster.KEY=VALUE on the command line overrides it.
partition:
account:
time: 04:00:00
nodes: 1
gpus_per_node: 1  # Or with a GPU type, such as a100:4.
cpus_per_task: 4
mem:  # Per node, such as 64G.
setup: []  # Shell lines to run first, such as "module load cuda".
sbatch: {}  # Any other options, such as {mem-per-gpu: 32G, exclusive: true}.
