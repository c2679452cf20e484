# How these folders were made, by commit 3125c8d. They are never made again.
# `unfinished` was stopped by SIGTERM after four updates. Of `whole`, which was not stopped, only the log is kept.
tiny="--preset quick --precision fp32 --steps 200 --updates 8 --frame-size 32 --planes 8 --projector-width 16
  --predictor-width 8 --target-every 3 --log-every 1 --snapshots 0 --eval-episodes 2 --eval-max-frames 400"
tcsr-train --game Centipede --tcsr --out unfinished $tiny
tcsr-train --game Centipede --tcsr --out whole $tiny
tcsr-eval unfinished --export agent
