# How these folders were made. The teacher was then deleted, and `unfinished` was stopped by SIGTERM after two updates.
tiny="--preset smoke --steps 16 --updates 4 --envs 2 --batch-size 4 --frame-size 16 --planes 2 --lstm-size 2 --support 1
  --projector-width 2 --predictor-width 2 --target-every 2 --log-every 1 --snapshots 1 --eval-episodes 1
  --eval-max-frames 16 --dataset-steps 16 --dataset-games 2 --window-steps 8"
tcsr-train --game Boxing --tcsr --out scratch $tiny
tcsr-train --game Breakout --as-source --out source $tiny
tcsr-eval source --collect data
tcsr-train --offline data --out teacher $tiny
tcsr-train --offline data --teachers teacher --out student $tiny
tcsr-train --game Pong --xtra --tcsr --decoder --pretrained student --out unfinished $tiny
