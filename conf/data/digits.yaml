_target_: dynens.data.builtin.bundled
name: digits
