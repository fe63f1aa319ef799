_target_: dynens.fusion.Gate
neighbors: true  # add a learned k-NN as an auxiliary learner; it stores encoded training rows in the model
effort: auto  # low, medium or high; auto: high on CUDA, low on a CPU
