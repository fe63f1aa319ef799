"""The names that formats 1 and 2 used, for the migration to format 3."""

# By registry tag, each renamed field, constructor parameter or attribute: {name in format 2: new name}.
# An entry also applies to subclasses, including the user's. The renames of one object are simultaneous.
# The tags "schema", "column" and "layout" stand for `Schema`, `Column` and `Layout`.
RENAMED_FIELDS: dict[str, dict[str, str]] = {}

# The registry tag of each class path that formats 1 and 2 wrote in skops files and `types` lists.
# Never edit these paths: if a class moves or is renamed, only its path in registry.py changes.
CLASS_PATH_TAGS = {
    # Format 1 only.
    "dynens.data.encoding.Encoder": "encoder",
    "dynens.pool.encoded.Neighbors": "neighbors",
    "dynens.pool.strong.Net": "mlp",
    # Format 2, and format 1 for the classes that it already had at these paths.
    "dynens.inputs.encoding.Encoder": "encoder",
    "dynens.inputs.words.Directions": "directions",
    "dynens.inputs.words.Words": "words",
    "dynens.pool.encoded.Encoded": "encoded",
    "dynens.pool.encoded.KNN": "neighbors",
    "dynens.pool.features.CategoryMeans": "category_means",
    "dynens.pool.features.Features": "features",
    "dynens.pool.features.Smooth": "smooth",
    "dynens.pool.features.SparseFeatures": "sparse_features",
    "dynens.pool.layers.Layers": "layers",
    "dynens.pool.members.Member": "member",
    "dynens.pool.strong.Boosting": "boosting",
    "dynens.pool.strong.Forest": "forest",
    "dynens.pool.strong.Linear": "linear",
    "dynens.pool.strong.MLP": "mlp",
    "dynens.pool.strong.OneThread": "one_thread",
    "dynens.pool.text.Text": "text",
    "dynens.pool.text.TextFeatures": "text_features",
    "dynens.pool.trees.BoostedTrees": "boosted_trees",
    "dynens.pool.trees.GrownTrees": "grown_trees",
}
