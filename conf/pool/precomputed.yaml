learners: precomputed  # the learner outputs in data.outputs
