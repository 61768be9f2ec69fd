"""The cell's half of ``shardgate hunt``. The search itself runs outside, in `shardgate_matrix.hunt`.

One `worker` serves a whole hunt. It reads `messages`, runs each example (`examples`), and for a fault
writes a standalone `script`. `settings` is the table of config keys that are varied.
"""
