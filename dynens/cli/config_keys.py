"""Detection of config keys that nothing reads. Hydra accepts any key that is added with + or in a file."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from inspect import Parameter, signature
from pkgutil import resolve_name
from typing import Any

from omegaconf import DictConfig, OmegaConf

# The keys and config groups of conf/train.yaml.
TOP_LEVEL_KEYS = (
    *("data", "pool", "model", "eval", "trainer", "logger"),
    *("cv", "features", "also", "metric", "segments", "threshold", "bounds", "refit", "tune"),
    *("seed", "device", "n_jobs", "threads", "cache_dir"),
)
# The fields of `Protocol`, whose import is slow.
EVAL_KEYS = ("name", "test", "folds", "repeats")
POOL_KEYS = ("learners",)
# The keys of the `data` group that are not arguments of its `_target_`.
EXTRA_DATA_KEYS = ("positive", "_target_", "_args_", "_convert_", "_recursive_")
DEFAULT_TRAINER_KEYS = ("accelerator", "devices", "max_epochs")
FILE_READER = "dynens.data.read_table"
TRAINER_CLASS = "lightning.pytorch.Trainer"

# The key in ${key}, ${..key} and ${oc.select:key,default}.
REFERENCE_PATTERN = re.compile(r"""\$\{\s*(?:oc\.[\w.]+:\s*['"]*)?(?P<key>[\w.-]+)""")
MIN_SIMILARITY = 0.75

REMEDY_BY_GROUP = {
    "data": "Column and reader options apply only with data=file. "
    "`dynens train data=file --cfg job` lists them.",
    "eval": "eval.test is for holdout, eval.folds for kfold, repeated_kfold and time, "
    "and eval.repeats for all but loo and time.",
    "trainer": "To pass any other argument to Lightning's Trainer, prefix the key with +.",
}
DEFAULT_REMEDY = "Replace it with --cfg job to list the valid keys."


def check_config_keys(raw_config: DictConfig, hydra_config: Any) -> None:
    """Raise ValueError if `raw_config` has a key that is neither a setting nor an interpolation variable."""
    message = describe_unknown_key(raw_config, hydra_config)
    if message is not None:
        raise ValueError(message)


def describe_unknown_key(raw_config: DictConfig, hydra_config: Any) -> str | None:
    """Return the error message for the first unknown key, or None if there is none.

    The keys of a method, a learner and a logger are checked when their constructors are called.
    """
    config: Any = OmegaConf.to_container(raw_config)
    config.pop("hydra", None)
    hydra_section: Any = OmegaConf.to_container(hydra_config)
    references = REFERENCE_PATTERN.findall(str([config, hydra_section]))
    # A run's saved config has no groups, and may have variables that only its `hydra` section used.
    is_saved_config = "model" not in hydra_config.runtime.choices
    overridden_keys = {re.split("[.=]", item.lstrip("+"))[0] for item in hydra_section["overrides"]["task"]}

    unknown_keys = [
        key for key in config if key not in TOP_LEVEL_KEYS and (not is_saved_config or key in overridden_keys)
    ]
    valid_keys = list(TOP_LEVEL_KEYS)
    for group, section in config.items():
        if group in TOP_LEVEL_KEYS and isinstance(section, dict):
            names = _list_valid_names(group, section)
            valid_keys += [f"{group}.{name}" for name in names]
            unknown_keys += [f"{group}.{name}" for name in section if name not in names]

    for key in map(str, unknown_keys):
        if not any(_refers_to(reference, key) for reference in references):
            remedy = _suggest_key(key, valid_keys) or _get_remedy(key, config)
            return f"Unknown config key {key!r}. {remedy}"
    return None


def describe_unknown_override(key: str) -> str:
    """Return the error message for an override without +, which Hydra rejects before there is a config."""
    group = key.partition(".")[0]
    valid_keys = [*TOP_LEVEL_KEYS, *(f"eval.{name}" for name in EVAL_KEYS)]
    valid_keys += [f"trainer.{name}" for name in DEFAULT_TRAINER_KEYS]
    valid_keys += [
        f"data.{name}" for name in ("positive", "rows", *signature(resolve_name(FILE_READER)).parameters)
    ]
    suggestion = None if key in valid_keys else _suggest_key(key, valid_keys)
    remedy = None if suggestion and group in REMEDY_BY_GROUP else REMEDY_BY_GROUP.get(group, DEFAULT_REMEDY)
    sentences = [f"Unknown config key {key!r}.", suggestion, remedy]
    return " ".join(filter(None, sentences))


def _list_valid_names(group: str, section: dict[str, Any]) -> list[str]:
    match group:
        case "eval":
            return list(EVAL_KEYS)
        case "pool" if "learners" in section:
            return list(POOL_KEYS)
        case "data":
            return [*EXTRA_DATA_KEYS, *_list_parameters(section.get("_target_"), section)]
        # Importing Lightning is slow, so it is skipped for the default keys.
        case "trainer" if not section.keys() <= set(DEFAULT_TRAINER_KEYS):
            return _list_parameters(TRAINER_CLASS, section)
    return list(section)


def _list_parameters(target: Any, section: dict[str, Any]) -> list[str]:
    """Return the parameters of the callable `target`, or the keys of `section` if they are not known."""
    try:
        parameters = signature(resolve_name(target)).parameters
    except ImportError, AttributeError, TypeError, ValueError:
        # Instantiating the section reports an invalid `_target_`.
        return list(section)
    accepts_any_key = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters.values())
    return list(section if accepts_any_key else parameters)


def _refers_to(reference: str, key: str) -> bool:
    """Return whether the interpolation `${reference}` may read `key` or one of its children.

    >>> _refers_to("paths.root", "paths"), _refers_to("..size", "pool.size"), _refers_to("seeds", "seed")
    (True, True, False)
    """
    if reference.startswith("."):
        return key.rpartition(".")[2] in reference.split(".")
    return f"{reference}.".startswith(f"{key}.")


def _suggest_key(key: str, valid_keys: Iterable[str]) -> str | None:
    """Suggest the key with the most similar last component, preferring one in the same group.

    >>> _suggest_key("eval.fold", ["eval.folds", "eval.test"]), _suggest_key("folds", ["eval.folds"])
    ("Did you mean 'eval.folds'?", "Did you mean 'eval.folds'?")
    """
    group, _, name = key.rpartition(".")
    ordered_keys = sorted(valid_keys, key=lambda valid_key: valid_key.rpartition(".")[0] == group)
    key_by_name = {valid_key.rpartition(".")[2]: valid_key for valid_key in ordered_keys}
    matches = get_close_matches(name.lower(), key_by_name, n=1, cutoff=MIN_SIMILARITY)
    return f"Did you mean {key_by_name[matches[0]]!r}?" if matches else None


def _get_remedy(key: str, config: dict[str, Any]) -> str:
    group = key.partition(".")[0]
    if group == "eval" or (group == "data" and config["data"].get("_target_") != FILE_READER):
        return REMEDY_BY_GROUP[group]
    return (
        f"Remove it, or refer to it as ${{{key}}} if it is your own variable. --cfg job lists the settings."
    )
