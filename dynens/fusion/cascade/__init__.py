"""The cascade, which queries the learners one at a time within a budget for the mean cost of a sample.

masked_fusion  a network that predicts from any subset of the learners' outputs
policy         a Q-network that estimates the value of querying each learner next
rollout        runs both networks on a batch of samples until the policy stops
frontier       measures the cost and score of many operating points, so that a budget can select one
method         fits the above in that order
"""
