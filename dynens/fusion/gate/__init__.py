"""The gate, the default method: stacked generalization whose parameters depend on the sample.

`Gate.learn` (method.py) runs steps 1 to 4 on the pool's out-of-fold outputs, within the limits of effort.py.

1. Auxiliary learners (auxiliary.py). Two model types are trained on the features and the targets, with
   cross-validation and a random search. Their out-of-fold predictions are appended to the pool's outputs.
   a. Kernel-weighted neighbors under a learned metric, as in neighborhood components analysis.
      metric_learning.py trains the embedding, neighborhood.py predicts with it, and kernel.py has the kernel.
   b. MLPs (mlp.py).
   Both use the networks of batched_networks.py, whose inputs come from quantile.py.
2. Stack selection (stack_selection.py). The default is convex weights. The mean, the full stack on the pool,
   and the full stack with the auxiliary outputs each replace the best stack so far only if they pass a paired
   z-test on the loss. A correction for the learners' class confusions is added under a test of its own.
3. Gating network (gating_network.py). An ensemble of MLPs maps a sample's features and outputs to offsets to
   the stack's parameters. It is trained on the loss of the fused prediction, and kept only if it passes a
   z-test on its early-stopping folds.
4. Out-of-distribution (OOD) fallback (ood.py). If a sample is far from every reference sample (a training
   sample that step 1a stored), its prediction is interpolated toward the mean of the pool.
5. Near-duplicate routing (near_duplicates.py). If the training data has undeclared groups of near-duplicates,
   `dynens.ensemble` fits one fusion for samples of seen groups and one for samples of unseen groups. A sample
   is routed by whether it has a near-duplicate in the training data.

`GateFusion` (fusion.py) is the result of steps 1 to 4, and applies them in the same order to predict.

Shapes use n samples, n_ref reference samples, d features, g continuous features, M learners, C classes,
T stack parameters and w embedding dimensions.
"""
