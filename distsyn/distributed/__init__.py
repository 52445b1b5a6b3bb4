"""Starting processes: local ranks, Submitit jobs, and what SLURM tells a job."""
