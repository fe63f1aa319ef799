_target_: dynens.data.builtin.bundled
name: breast_cancer
