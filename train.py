"""Fit a pool and a method, and evaluate them against the baselines.

python train.py model=neighbor_acc
python train.py data=file data.path=churn.csv data.target=left eval=kfold
python train.py -m model=loss_predictor,neighbor_acc seed=0,1,2
"""

import sys
from pathlib import Path

from dynens.cli import exit_on_bad_input
from dynens.cli.train import main

CONFIG_DIRECTORY = Path(__file__).resolve().parent / "conf"

if __name__ == "__main__":
    exit_on_bad_input(lambda: main(sys.argv[1:], config_path=str(CONFIG_DIRECTORY)))
