"""The fusion methods, which combine the learners' output tensors, and their registry by name."""

from difflib import get_close_matches

from dynens.fusion.base import Fusion, Method
from dynens.fusion.baselines import BestSingle, Greedy, Majority, Mean
from dynens.fusion.cascade.method import Cascade
from dynens.fusion.classic import CLASSIC_METHODS
from dynens.fusion.gate.method import Gate
from dynens.fusion.module import Fitted
from dynens.fusion.stacking import Stacking
from dynens.fusion.su_chen import Confidence, LossPredictor, NeighborAccuracy

BASELINES: dict[str, type[Method]] = {
    "majority": Majority,
    "mean": Mean,
    "best_single": BestSingle,
    "greedy": Greedy,
    "stacking": Stacking,
}
METHODS: dict[str, type[Method]] = {
    "gate": Gate,
    "cascade": Cascade,
    "confidence": Confidence,
    "loss_predictor": LossPredictor,
    "neighbor_acc": NeighborAccuracy,
    **BASELINES,
    **CLASSIC_METHODS,
}

__all__ = ["BASELINES", "METHODS", "Fitted", "Fusion", "Method", "get_method_name", "resolve_method"]
# A config can name every method as `dynens.fusion.<ClassName>`.
globals().update({method_class.__name__: method_class for method_class in CLASSIC_METHODS.values()})


def resolve_method(method: str | Method) -> Method:
    """Return `method` if it is an object, and else the method of that name with default hyperparameters."""
    if isinstance(method, Method):
        return method
    if not isinstance(method, str):
        raise ValueError(
            f"method must be a name or an object such as NeighborAccuracy(k=50), got {method!r}."
        )
    if method not in METHODS:
        close_matches = get_close_matches(method.lower(), METHODS, n=3, cutoff=0.5) or METHODS
        raise ValueError(f"There is no method {method!r}. Did you mean {', '.join(close_matches)}?")
    return METHODS[method]()


def get_method_name(method: Method) -> str:
    """Return the method's key in `METHODS` or, for a user-defined method, the name of its class."""
    for name, method_class in METHODS.items():
        if type(method) is method_class:
            return name
    return type(method).__name__
