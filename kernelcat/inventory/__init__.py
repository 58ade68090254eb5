"""The command line, and the work behind its commands.

- The command line: `cli` and `commands`, with `options`, `shapes` and `terminal`.
- Answers and times: `verification`, `comparison`, `timing`, and `probes` for `doctor`.
- Compiling for absent cards: `fitting`, with `sampling` and `forks`.
- Grades: `evidence` stores results, `sources` tells when they are stale, `grades` judges them, and `pages` prints them.
- Warm-up: `warming`, with `model_calls`.
- The shadow mode: `shadowing`, with `saved_call`, `spans` and `footprint`.
"""
