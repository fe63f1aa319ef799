"""The suites. Each is a module of this package that defines:

- `add_arguments(parser)`, which adds its options. It may set the defaults of `cases`, `seeds` and
  `max_threads`.
- `CASES`, which maps each case's name to a generator function `(args, seed) -> Iterator[Measurement]`.
"""

from pathlib import Path

OUTPUT_DIRECTORY = Path("outputs/benchmarks")

SUITES = {
    "accuracy": "gain of the gate and of other fusion methods over the best single learner",
    "answers": "fusion and cascades on the saved predictions of real models",
    "classic": "speed of the classic methods against DESlib and deskit",
    "commands": "time and peak memory of `dynens train` and `dynens predict`",
    "contention": "fit time while other processes occupy every core",
    "decisions": "intervals and sets against MAPIE, and a cost-sensitive threshold",
    "defaults": "default parameters against LightGBM, CatBoost and a random forest",
    "gpu": "time and peak memory on a GPU, against the same machine's CPU",
    "knn": "speed of dynens.knn against scikit-learn and faiss",
    "latency": "fit time, throughput and latency of the default model on one thread",
    "messy": "robustness to duplicates, groups, time order and outliers",
    "missing": "loss when a tenth of the learners' outputs is missing",
    "published": "default parameters against the published results of TALENT",
    "speed": "time and peak memory of the Python API",
    "text": "default parameters on a text column against TF-IDF",
}
