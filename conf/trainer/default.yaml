# Arguments for Lightning's Trainer. Add others with +trainer.NAME=VALUE.
accelerator: auto
devices: 1
max_epochs: 200  # an epoch has 16 steps; early stopping ends most runs sooner
