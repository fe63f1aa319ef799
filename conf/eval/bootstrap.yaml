name: bootstrap  # tests on the out-of-bag rows
repeats: 10
